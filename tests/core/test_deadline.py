from omnirt.core.deadline import SchedulingState, StreamTracker
from omnirt.protocol.worker import StreamCost


def playing(tracker, seconds):
    scheduling = SchedulingState(0, tracker=tracker)
    scheduling.record_audio(seconds, now=100)
    return scheduling


def test_only_steps_for_an_audio_stream_and_their_speech_are_counted():
    tracker = StreamTracker()
    scheduling = SchedulingState(0, tracker=tracker, playback_speed=2)
    scheduling.record_step(now=99)
    scheduling.record_audio(4, now=100)
    assert tracker.collect_cost(0.9) is None and scheduling.underrun_at == 102
    scheduling.record_step(now=100)
    assert tracker.collect_cost(0.1) == StreamCost(0.1, 0)
    scheduling.record_step(now=101)
    scheduling.record_audio(6, now=101)
    assert tracker.collect_cost(0.2) == StreamCost(0.2, 6)
    assert tracker.collect_cost(0.3) is None
    scheduling.interrupt(now=102)
    scheduling.record_step(now=102)
    assert tracker.collect_cost(0.4) is None


def test_streams_that_would_underrun_together_become_urgent_earlier():
    tracker = StreamTracker()
    ample, crowd = playing(tracker, 50), [playing(tracker, 5 + n / 100) for n in range(10)]
    ample.record_step(now=100)
    ample.record_audio(5, now=100)
    tracker.collect_cost(0.5)
    assert crowd[0].near_underrun(now=100) and not crowd[-1].near_underrun(now=100) and not ample.near_underrun(now=100)
    for scheduling in crowd[1:]:
        scheduling.end_answer()
    tracker.collect_cost(None)
    assert not crowd[0].near_underrun(now=100)


def test_stream_whose_steps_produce_no_audio_goes_back_to_round_robin():
    scheduling = SchedulingState(0)
    scheduling.record_audio(1, now=100)
    scheduling.record_step(now=102)
    assert scheduling.deadline == 101
    scheduling.record_step(now=104)
    assert scheduling.deadline == 106
