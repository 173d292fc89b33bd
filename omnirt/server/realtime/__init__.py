"""WebSocket /v1/realtime: OpenAI's Realtime protocol, and with `?duplex=1` its extensions."""
