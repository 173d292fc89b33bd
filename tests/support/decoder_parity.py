"""Compare a decoder's greedy tokens with transformers', in float32."""

import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatInput, ChatMessage
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput
from omnirt.testing.driver import StageDriver

CPU = load_platform("cpu")
LENGTH = 36  # more than a block, so that every request needs another one as it decodes
QUESTIONS = ["Name the planets in order.", "Écris un poème sur la mer, 你好 🙂", "Why is the sky blue? " * 9]


def prompt_of(pipeline, *parts):
    return pipeline.chat(ChatInput([ChatMessage("user", list(parts))]), [SamplingParams()])[0].updates[0].inputs


def greedy_along(reference, inputs, tokens):
    """Return the reference's argmax after each prefix of `tokens`: `tokens` itself if it would generate them."""
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]])], 1)
    with torch.inference_mode():
        logits = reference(**{**inputs, "input_ids": ids, "attention_mask": None}, logits_to_keep=LENGTH).logits
    return logits[0].argmax(1).tolist()


def make_driver(model, blocks=64, batch_tokens=512):
    return StageDriver(model, CPU, SchedulerConfig(8, batch_tokens, blocks * CPU.block_size, blocks), torch.float32)


def generate(stage, prompts, length=LENGTH):
    names = [f"{len(stage.outputs)}.{n}" for n in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        stage.submit(name, Append(prompt), EndInput(), max_tokens=length, ignore_eos=True)
        stage.step()
    stage.drain()
    return [stage.tokens(name) for name in names], [stage.finish(name).usage.cached_tokens for name in names]


def check_every_way(model, prompts, reference, inputs):
    """Alone, in a mixed batch, on a prefix hit and after preemption."""
    mixed = make_driver(model, batch_tokens=45)
    generated = generate(mixed, prompts)[0]
    expected = [greedy_along(reference, *each) for each in zip(inputs, generated, strict=True)]
    assert generated == expected and len({tuple(tokens) for tokens in expected}) == len(expected)
    assert generate(make_driver(model), prompts[:1])[0] == expected[:1]
    tokens, cached = generate(mixed, prompts)
    assert tokens == expected
    assert cached == [(len(prompt.token_ids) - 1) // CPU.block_size * CPU.block_size for prompt in prompts]
    assert any(cached)
    tight = make_driver(model, blocks=sum(-(-len(prompt.token_ids) // CPU.block_size) for prompt in prompts))
    assert generate(tight, prompts)[0] == expected
    assert tight.runner.stats().preemptions
