"""Ask a running server a spoken question. Print the answer's text as it streams, and save its audio.

python examples/ask_aloud.py [RECORDING]

Without a recording, the server speaks a sample question first.
"""

import base64
import os
import sys
import wave
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OMNIRT_API_KEY", "unused"),
)

if len(sys.argv) > 1:
    question = Path(sys.argv[1]).read_bytes()
else:
    question = client.audio.speech.create(
        model="omnirt", voice="alloy", input="Why do birds fly south in winter?"
    ).content

stream = client.chat.completions.create(
    model="omnirt",
    messages=[
        {
            "role": "user",
            "content": [
                {"type": "input_audio", "input_audio": {"data": base64.b64encode(question).decode(), "format": "mp3"}}
            ],
        }
    ],
    modalities=["text", "audio"],
    audio={"voice": "alloy", "format": "pcm16"},
    max_completion_tokens=120,
    stream=True,
)
with wave.open("answer.wav", "wb") as answer:
    answer.setparams((1, 2, 24000, 0, "NONE", ""))
    for chunk in stream:
        delta = chunk.choices[0].delta.model_dump()
        print(delta["content"] or "", end="", flush=True)
        answer.writeframes(base64.b64decode((delta.get("audio") or {}).get("data") or ""))
print("\nThe spoken answer is in answer.wav")
