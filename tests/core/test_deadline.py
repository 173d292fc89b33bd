from omnirt.core.deadline import SchedulingState, StreamTracker
from omnirt.protocol.worker import StreamCost


def listening(audience, seconds, speed=1):
    scheduling = SchedulingState(audience, speed)
    scheduling.heard(seconds, now=100)
    return scheduling


def test_only_steps_for_a_listener_and_the_speech_that_they_make_are_counted():
    audience = StreamTracker()
    scheduling = SchedulingState(audience, speed=2)
    scheduling.served(now=99)
    scheduling.heard(4, now=100)
    assert audience.review(0.9) is None and scheduling.underrun_at == 102
    scheduling.served(now=100)
    assert audience.review(0.1) == StreamCost(0.1, 0)
    scheduling.served(now=101)
    scheduling.heard(6, now=101)
    assert audience.review(0.2) == StreamCost(0.2, 6)
    assert audience.review(0.3) is None
    scheduling.interrupted(now=102)
    scheduling.served(now=102)
    assert audience.review(0.4) is None


def test_listeners_who_will_run_dry_together_go_first_sooner():
    audience = StreamTracker()
    ample, crowd = listening(audience, 50), [listening(audience, 5 + n / 100) for n in range(10)]
    ample.served(now=100)
    ample.heard(5, now=100)
    audience.review(0.5)
    assert crowd[0].near_underrun(now=100) and not crowd[-1].near_underrun(now=100) and not ample.near_underrun(now=100)
    for scheduling in crowd[1:]:
        scheduling.ended()
    audience.review(None)
    assert not crowd[0].near_underrun(now=100)
