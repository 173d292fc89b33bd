from omnirt.runtime.pace import Audience, Pace, Toil


def listening(audience, seconds, speed=1):
    pace = Pace(audience, speed)
    pace.heard(seconds, now=100)
    return pace


def test_only_steps_for_a_listener_and_the_speech_that_they_make_are_counted():
    audience = Audience()
    pace = Pace(audience, speed=2)
    pace.served(now=99)
    pace.heard(4, now=100)
    assert audience.review(0.9) is None and pace.dry_at == 102
    pace.served(now=100)
    assert audience.review(0.1) == Toil(0.1, 0)
    pace.served(now=101)
    pace.heard(6, now=101)
    assert audience.review(0.2) == Toil(0.2, 6)
    assert audience.review(0.3) is None
    pace.interrupted(now=102)
    pace.served(now=102)
    assert audience.review(0.4) is None


def test_listeners_who_will_run_dry_together_go_first_sooner():
    audience = Audience()
    ample, crowd = listening(audience, 50), [listening(audience, 5 + n / 100) for n in range(10)]
    ample.served(now=100)
    ample.heard(5, now=100)
    audience.review(0.5)
    assert crowd[0].running_dry(now=100) and not crowd[-1].running_dry(now=100) and not ample.running_dry(now=100)
    for pace in crowd[1:]:
        pace.ended()
    audience.review(None)
    assert not crowd[0].running_dry(now=100)
