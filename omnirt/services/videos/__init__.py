"""Video jobs, which survive a restart. Start with `service.py`.

A request takes a reservation (`queue.py`) and becomes a job (`job.py`) in the store (`store.py`). The server that
holds the job's lock (`locks.py`) runs it (`runner.py`).
"""
