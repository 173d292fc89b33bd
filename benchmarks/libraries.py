"""The cascade without a server: Whisper, a language model and Piper, each called as its documentation shows."""

import io
import os
import time
import timeit
import wave
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

import numpy as np
import soxr
from huggingface_hub import hf_hub_download

if TYPE_CHECKING:
    from piper import PiperVoice

ASR, LLM, TTS = "openai/whisper-base", "HuggingFaceTB/SmolLM2-135M-Instruct", "rhasspy/piper-voices"
REPLY_TOKENS = 64


def load_voice(name: str) -> "PiperVoice":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported
    from piper import PiperVoice

    locale, speaker, quality = name.split("-")
    file = f"{locale.split('_')[0]}/{locale}/{speaker}/{quality}/{name}.onnx"
    return PiperVoice.load(hf_hub_download(TTS, file), hf_hub_download(TTS, f"{file}.json"))


def speak(voice: "PiperVoice", text: str) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        voice.synthesize_wav(text, writer)
    return file.getvalue()


def _dtypes_worth_trying() -> list[str]:
    """Where the CPU only emulates bfloat16, a trial of Whisper in it would take longer than all the rest."""
    import torch

    def cost(dtype: str) -> float:
        matrix = torch.ones(512, 512, dtype=getattr(torch, dtype))
        return min(timeit.repeat(lambda: torch.nn.functional.linear(matrix, matrix), number=1, repeat=5))

    return ["float32", "bfloat16"] if cost("bfloat16") < 3 * cost("float32") else ["float32"]


class InTurn:
    def __init__(self, voice: str) -> None:
        os.environ["USE_HUB_KERNELS"] = "0"
        from transformers import AutoTokenizer, WhisperProcessor

        self._voice = load_voice(voice)
        self._processor: Any = WhisperProcessor.from_pretrained(ASR)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(LLM)

    def first_audio(self, warm_up: Sequence[bytes], questions: Sequence[bytes]) -> dict[str, float]:
        """Median seconds for each step and in all. Each model runs in the dtype that is faster on this machine."""
        from transformers import AutoModelForCausalLM, WhisperForConditionalGeneration

        dtypes = _dtypes_worth_trying()
        whispers = [WhisperForConditionalGeneration.from_pretrained(ASR, dtype=dtype) for dtype in dtypes]
        llms = [AutoModelForCausalLM.from_pretrained(LLM, dtype=dtype) for dtype in dtypes]
        trials = [
            [self._answer(whisper, llm, question) for question in warm_up][-1]
            for whisper, llm in zip(whispers, llms, strict=True)
        ]
        hearing, writing = (int(np.argmin([trial[step] for trial in trials])) for step in (0, 1))
        runs = [self._answer(whispers[hearing], llms[writing], question) for question in questions]
        steps = (f"Whisper in {dtypes[hearing]}", f"{REPLY_TOKENS} tokens in {dtypes[writing]}", "Piper's first chunk")
        parts = {f"of which {name}, s": median(run[step] for run in runs) for step, name in enumerate(steps)}
        return {"First audio, median, s": median(map(sum, runs)), **parts}

    def _answer(self, whisper: Any, llm: Any, question: bytes) -> tuple[float, float, float]:
        # onnxruntime's threads spin for a while after a call; the next question should not pay for that.
        time.sleep(1)
        began = time.perf_counter()
        with wave.open(io.BytesIO(question)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 32768
            samples = soxr.resample(samples, file.getframerate(), 16_000)
        features = self._processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
        text = self._processor.batch_decode(whisper.generate(features.to(whisper.dtype)), skip_special_tokens=True)[0]
        heard = time.perf_counter()

        prompt = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": text.strip()}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = llm.generate(**prompt, do_sample=False, min_new_tokens=REPLY_TOKENS, max_new_tokens=REPLY_TOKENS)
        reply = self._tokenizer.decode(tokens[0, -REPLY_TOKENS:], skip_special_tokens=True)
        written = time.perf_counter()

        next(iter(self._voice.synthesize(reply)))
        return heard - began, written - heard, time.perf_counter() - written
