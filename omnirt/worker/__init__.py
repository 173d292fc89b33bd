"""The worker process, which loads stages, runs their steps and reports to the engine.

Start at `loop.py`, the step loop. `router.py` moves data between stages, and `connector.py` between processes.
"""
