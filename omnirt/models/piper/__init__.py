"""Piper voices: text to speech, a clause or sentence at a time."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it at import.
