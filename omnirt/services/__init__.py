"""What is built on top of the engine: stored voices, image generation and video jobs.

Start with `runtime.py`, which assembles the engine and these services for the server and the Python API.
"""
