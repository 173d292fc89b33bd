"""The engine's side of the workers: starts them, talks to them and restarts them. Start with `pool.py`.

A worker is a group of processes, one for each device, that start and fail together.
"""
