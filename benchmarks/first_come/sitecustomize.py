"""With this folder on PYTHONPATH, a server works first come, first served: the baseline of `benchmarks.callers`.

A request keeps the deadline from its arrival, playback is not tracked, and every stream is admitted at once.
"""

import sys

try:
    from omnirt.core.deadline import SchedulingState
    from omnirt.core.policy import SchedulingPolicy
    from omnirt.engine.requests.playback_admission import PlaybackAdmission

    for owner, name in (
        (SchedulingState, "record_step"),
        (SchedulingState, "record_audio"),
        (SchedulingPolicy, "record_step"),
        (PlaybackAdmission, "_has_room"),
    ):
        getattr(owner, name)
        setattr(owner, name, lambda *_: True)
except Exception as error:  # Python would only print it, and the baseline would be the usual scheduling.
    sys.exit(f"the first-come-first-served baseline no longer fits the runtime: {error!r}")
