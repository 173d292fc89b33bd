"""The path of a request through the engine. Start with `RequestStream.run` in `stream.py`, which drives these steps:

1. `admission.py` decides whether the request gets in, in which class, and how long it waits.
2. `input_processor.py` validates it and turns it into stage requests.
3. `stream.py` sends those to the workers, yields their output, and retries once if a worker dies.
"""
