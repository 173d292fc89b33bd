"""WebSocket /v1/realtime: OpenAI's Realtime API, and with `?duplex=1` vLLM-Omni's extensions to it.

One spoken turn goes through these modules:

1. `connection.py` accepts the socket and creates a `Session`, or resumes one.
2. `session.py` parses each `input_audio_buffer.append`, finds its handler in `handlers.py`, decodes the audio and
   passes it to the session's `TurnPolicy`.
3. `turn_detection.py` buffers the audio, and runs the VAD to find where speech starts and stops.
4. `policies/turn_based/` takes over:
   - `policy.py` commits the turn as an item (`conversation.py`), and has it transcribed (`transcription.py`).
   - `state.py` decides that a response is due. If the user barges in, it decides to cancel that response.
   - `context_window.py` renders the conversation as a prompt, and truncates it if it does not fit.
   - `responses.py` runs the prompt on the engine.
5. `response.py` turns the engine's outputs into server events, and `event_queue.py` holds them until they are sent.

A natively duplex model decides by itself when to speak, so `policies/native_duplex.py` replaces step 4.
Events here are in OpenAI's GA form; `omnirt.compat.realtime` translates the other spellings.
"""
