"""Scheduling, in plain Python: no tensor operation, no platform and no clock (callers pass `now`).

Start at `scheduler.py`, which builds each step of one stage. `admission.py` decides which requests hold a slot and
which are preempted, and `kv_cache_manager.py` allocates and frees their KV blocks. `deadline.py` gives each request its
priority, and `policy.py` orders the stages of a process.
"""
