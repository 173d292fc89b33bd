"""The front-end process: it plans memory, supervises the workers, and admits and follows requests.

Start with `engine.py`, the interface that the server, the services and the Python API use. Behind it are `requests/`
(admission and input processing), `planning/` (memory and placement), `workers/` (processes) and `observability/`.
"""
