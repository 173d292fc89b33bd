import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from omnirt import AsyncOmni, ConfigError, EngineError, InvalidRequestError, Omni, Reply, Sampling, Speech
from tests.support.server import JOHN, PIPER, SMOLLM, WHISPER, audio_part, wav

HELLO = [{"role": "user", "content": "Hello"}]


def workers():
    return [child for child in psutil.Process().children() if "omnirt.worker" in child.cmdline()]


@pytest.mark.extended
def test_blocking_api_speaks_hears_and_answers(tmp_path):
    with Omni(asr=WHISPER, llm=SMOLLM, tts=PIPER, device="cpu") as omni:
        question = omni.speak("What is the capital of France?", seed=1)
        (path := tmp_path / "question.wav").write_bytes(wav(question.samples, question.sample_rate))
        transcript = omni.transcribe(path)
        assert (transcript.text, transcript.language) == ("What is the capital of France?", "english")
        messages, greedy = [{"role": "user", "content": [audio_part(path.read_bytes())]}], Sampling(temperature=0)
        *pieces, reply = omni.chat_stream(messages, voice=omni.voices()[0], sampling=greedy)
        assert isinstance(reply, Reply) and reply.text == "".join(p for p in pieces if isinstance(p, str))
        heard = np.concatenate([piece.samples for piece in pieces if isinstance(piece, Speech)])
        np.testing.assert_array_equal(heard, reply.speech.samples)
        with ThreadPoolExecutor(3) as pool:
            texts = {reply.text for reply in pool.map(lambda _: omni.chat(messages, sampling=greedy), range(3))}
        assert texts == {reply.text} == {"The capital of France is Paris."}
        with pytest.raises(InvalidRequestError, match=r"messages\[0\].role"):
            omni.chat([{"content": "Hello"}], voice=JOHN)
        unfinished = omni.chat_stream(HELLO, sampling=Sampling(ignore_eos=True))
        next(unfinished)
    assert not workers()
    with pytest.raises(EngineError, match="closed"):
        next(unfinished)


async def test_async_api_batches_and_a_cancelled_call_frees_its_slot(tiny_model, tmp_path):
    (config := tmp_path / "one.yaml").write_text("stages: [{stage_id: 0, max_num_seqs: 1}]")
    async with AsyncOmni(tiny_model, device="cpu", dtype="float32", deploy_config=config) as omni:
        endless = omni.chat_stream(HELLO, sampling=Sampling(ignore_eos=True))
        await anext(endless)
        sampling = Sampling(max_tokens=8, seed=1, ignore_eos=True, logprobs=2)
        waiting = asyncio.gather(*(omni.chat(HELLO, sampling=sampling) for _ in range(2)))
        await endless.aclose()
        first, second = await waiting
    assert first.token_ids == second.token_ids == [entry.token_id for entry in first.logprobs]
    assert (first.finish_reason, first.usage.generated_tokens, first.speech) == ("length", 8, None)


def test_model_that_cannot_load_says_why_and_leaves_no_worker(tiny_model, tmp_path):
    for file in tiny_model.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes().replace(b"model.norm.weight", b"model.nrom.weight"))
    with pytest.raises(EngineError, match=r"lacks the weight model\.norm\.weight"):
        Omni(tmp_path, device="cpu")
    assert not workers()
    (tmp_path / "model.safetensors").write_bytes((tiny_model / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ConfigError, match="damaged or incomplete"):
        Omni(tmp_path, device="cpu")
