"""A test client on top of `openai`'s realtime client. It validates every GA event against that package's types."""

import base64
import json
from typing import Self

from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from tests.support.server import wait_until

_EVENT = TypeAdapter(RealtimeServerEvent)
_EXTENSIONS = ("response.listen", "response.speak", "overlap.", "playback.", "turn.")
GREEDY = {"temperature": 0, "seed": 1}
MANUAL = {"audio": {"input": {"turn_detection": None}}}
TEXT_ONLY = {"output_modalities": ["text"]}
ENDLESS = {"ignore_eos": True, "max_output_tokens": 4000}
STORY = "Describe a walk in the forest in three short sentences."


def silence(seconds, rate=24000):
    return bytes(2 * int(seconds * rate))


class RealtimeClient:
    def __init__(self, server, session=None, **query):
        self.events, self.extended = [], "duplex" in query
        self.connection = server.client.realtime.connect(model="any", extra_query=query).enter()
        if not query.get("resume"):
            self.created = self.next()
            if self.created["type"] == "session.created":
                self.update(**GREEDY | (session or {}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception):
        self.connection.close()

    def send(self, kind, **fields):
        self.connection.send_raw(json.dumps({"type": kind, **fields}))

    def next(self):
        event = json.loads(self.connection.recv_bytes())
        kind = event["type"]
        if not self.extended or not kind.startswith((*_EXTENSIONS, "session.")):
            _EVENT.validate_python(event, strict=True)
        self.events.append(event)
        return event

    def until(self, kind):
        while (event := self.next())["type"] != kind:
            assert event["type"] != "error", event
        return event

    def refusal(self, kind, **fields):
        """Send an event that must be rejected, and return the error."""
        self.send(kind, event_id="mine", **fields)
        error = self.until("error")["error"]
        assert error["event_id"] == "mine"
        return error

    def update(self, **session):
        self.connection.session.update(session={"type": "realtime", **session})
        return self.until("session.updated")

    def speak(self, pcm, piece=4800, **fields):
        for at in range(0, len(pcm), piece):
            self.send("input_audio_buffer.append", audio=base64.b64encode(pcm[at : at + piece]).decode(), **fields)

    def write(self, text, role="user", **fields):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        self.connection.conversation.item.create(item={"type": "message", "role": role, "content": [part]}, **fields)
        return self.until("conversation.item.done")["item"]

    def ask(self, text=None, **response):
        """Request a response, after a user message if `text` is given, and return it once it is done."""
        if text is not None:
            self.write(text)
        self.connection.response.create(response=response)
        return self.done()

    def done(self):
        return self.until("response.done")["response"]

    def retrieve(self, item_id):
        self.connection.conversation.item.retrieve(item_id=item_id)
        return self.until("conversation.item.retrieved")["item"]

    def of(self, kind, response=None):
        found = [event for event in self.events if event["type"] == kind]
        return [event for event in found if response is None or event["response_id"] == response["id"]]

    def sound(self, response):
        return b"".join(base64.b64decode(e["delta"]) for e in self.of("response.output_audio.delta", response))

    def transcripts(self):
        return [event["transcript"] for event in self.of("conversation.item.input_audio_transcription.completed")]


def response_text(holder):
    """The text of an item, or of a response's first."""
    (part,) = holder["output"][0]["content"] if "output" in holder else holder["content"]
    return part["transcript"] if "transcript" in part else part["text"]


def text_and_prompt_tokens(response):
    """A response's text and its number of prompt tokens."""
    return response_text(response).strip(), response["usage"]["input_tokens"]


def as_chat(server, *texts, max_tokens=8):
    """The text and prompt tokens of a chat completion over these turns, the user's first."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    reply = server.client.chat.completions.create(model="any", messages=messages, max_tokens=max_tokens, **GREEDY)
    return reply.choices[0].message.content.strip(), reply.usage.prompt_tokens


def start_endless_response(caller):
    """Start a response that would last minutes, and return its first audio delta."""
    caller.write(STORY)
    caller.connection.response.create(response=ENDLESS)
    return caller.until("response.output_audio.delta")


def sessions(server):
    return server.http.get("/health").json()["sessions"]


def wait_for_sessions(server, active=0):
    wait_until(lambda: sessions(server)["active"] == active, f"{active} sessions", 60)
