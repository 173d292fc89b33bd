"""The typed messages between the front end, the workers and their stages.

Start at `stage.py`, which has a stage's inputs, and `outputs.py`.
`worker.py` has the messages to and from a worker process.
"""
