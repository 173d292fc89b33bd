"""A client for /v1/audio/speech/stream, and the pitch of speech."""

import json

import numpy as np
from websockets.sync.client import connect

from tests.support.server import LINDA


def pitch(pcm):
    frames = np.lib.stride_tricks.sliding_window_view(np.frombuffer(pcm, "<i2").astype(float), 1200)[::600]
    loud = frames[frames.std(1) > frames.std()]
    likeness = np.fft.irfft(np.abs(np.fft.rfft(loud, 2400)) ** 2)
    return 24000 / np.median(60 + likeness[:, 60:400].argmax(1))


def opened(server, **options):
    return connect(f"ws{server.url.removeprefix('http')}/v1/audio/speech/stream", proxy=None, max_size=None, **options)


def send(socket, kind, **fields):
    socket.send(json.dumps({"type": kind, **fields}))


def configure(socket, **fields):
    send(socket, "session.config", **{"voice": LINDA, "seed": 1, **fields})


def until(socket, kind):
    received = []
    while not (received and isinstance(received[-1], dict) and received[-1]["type"] == kind):
        message = socket.recv(120)
        received.append(message if isinstance(message, bytes) else json.loads(message))
    return received


def utter(socket, *pieces):
    for piece in pieces:
        send(socket, "input.text", text=piece)
    send(socket, "input.done")
    return until(socket, "session.done")


def audio(received):
    return b"".join(message for message in received if isinstance(message, bytes))


def texts(received):
    return [message["sentence_text"] for message in received if isinstance(message, dict) and "format" in message]
