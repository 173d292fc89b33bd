"""Runs a model as a stage, on any platform.

Start at `model_runner.py`, which owns the requests and drives the scheduler. `execute.py` runs one step, and
`interfaces.py` is what a new model implements.
"""
