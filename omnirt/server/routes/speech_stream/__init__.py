"""WebSocket /v1/audio/speech/stream: speech for text that arrives in pieces."""

from omnirt.server.routes.speech_stream.connection import speech_stream

__all__ = ["speech_stream"]
