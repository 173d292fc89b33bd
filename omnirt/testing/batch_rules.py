"""The rules about sharing a batch: identity, not position, and neighbours that do not matter."""

from typing import Any

import torch

from omnirt.protocol.stage import Append, EndInput, Snapshot, TextDelta, TokenInputs
from omnirt.testing.driver import Driver
from omnirt.testing.probes import StrictChunk, Vocoder
from omnirt.testing.reference import ReferencePlatform
from omnirt.testing.rig import Rig


def logit_bound(dtype: torch.dtype) -> float:
    """How far a teacher-forced logit may move, as a share of the largest logit."""
    return 1e-4 if dtype == torch.float32 else 0.05


def _teacher_forced(stage: Driver, prompt: TokenInputs, rest: list[int]) -> torch.Tensor:
    """The logits of every row: the prompt's from a prefill, and the rest from a decode step each."""
    stage.submit(
        "forced", Append(prompt), *(Append(TokenInputs([token])) for token in rest), hidden_from=0, max_tokens=1
    )
    stage.drain()
    logits: torch.Tensor = stage.model.logits(stage.hidden("forced"))
    return logits.cpu()


def _exact(prompt: TokenInputs, rest: list[int]) -> torch.Tensor:
    length = len(prompt.token_ids) + len(rest)
    return _teacher_forced(Rig(ReferencePlatform()).actor(blocks=length, context=length), prompt, rest)


class BatchRules:
    def test_conditioning_follows_the_request_wherever_the_holes_are(self, rig: Rig) -> None:
        stage, voices = rig.actor(rows=rig.block), {"d": "", "f": "ann", "a": "", "e": "bob", "b": "cy", "c": ""}
        for index, (name, voice) in enumerate(voices.items()):
            prompt = Append(rig.prompt(40 - 6 * index, index), {"voice": voice} if voice else {})
            stage.submit(name, prompt, EndInput(), max_tokens=3 + index)
            stage.step()
        stage.drain()
        for index, (name, voice) in enumerate(voices.items()):
            assert [item.text for item in stage.items(name) if isinstance(item, TextDelta)] == [voice] * (3 + index)

    def test_missing_required_entry_fails_that_request_alone(self, rig: Rig) -> None:
        stage = rig.stepwise(Vocoder(payload_type=StrictChunk))
        for name, extra in (("a", {"voice": 10}), ("voiceless", {}), ("b", {"voice": 20})):
            stage.submit(name, Snapshot({"codes": [1], **extra}), EndInput())
        stage.drain()
        assert [stage.chunks(name) for name in ("a", "voiceless", "b")] == [[[11]], [], [[21]]]
        assert stage.finish("voiceless").reason == "invalid" and "voice" in stage.finish("voiceless").message

    def test_exception_in_a_step_fails_only_the_request_that_caused_it(self, rig: Rig) -> None:
        stage = rig.actor()
        for index in range(3):
            stage.submit(str(index), Append(rig.prompt(9, index), {"failing": index == 1}), EndInput(), max_tokens=4)
        stage.drain()
        assert (stage.finish("1").reason, stage.finish("1").message) == ("error", "ArithmeticError: as scripted")
        for index in (0, 2):
            assert stage.tokens(str(index)) == rig.alone(rig.prompt(9, index), max_tokens=4)

    def test_seeded_request_is_the_same_alone_and_in_any_batch(self, rig: Rig) -> None:
        styles: list[dict[str, Any]] = [
            {},
            {"temperature": 1.0, "seed": 1},
            {"temperature": 1.0, "seed": 2},
            {"temperature": 0.7, "top_k": 20, "seed": 3, "repetition_penalty": 1.3},
            {"temperature": 1.5, "top_p": 0.8, "seed": 4, "frequency_penalty": 0.5},
        ]
        prompts = [rig.prompt(3 + 19 * n, n, picture=n if n % 2 else None) for n in range(len(styles))]
        expected = [rig.alone(prompt, max_tokens=12, **style) for prompt, style in zip(prompts, styles, strict=True)]
        assert expected[1] != rig.alone(prompts[1], max_tokens=12, temperature=1.0, seed=2)
        for order, rows in (([0, 1, 2, 3, 4], 512), ([4, 2, 0, 3, 1], 13)):
            stage = rig.actor(slots=4, rows=rows)
            for n in order:
                stage.submit(str(n), Append(prompts[n]), EndInput(), max_tokens=12, **styles[n])
                stage.step(2)
            stage.drain()
            assert [stage.tokens(str(n)) for n in range(len(styles))] == expected

    def test_logits_in_every_dtype_match_the_reference_alone_and_in_a_batch(self, rig: Rig) -> None:
        prompt, rest = rig.prompt(2 * rig.block + 5), rig.prompt(6, seed=1).token_ids
        exact = _exact(prompt, rest)
        for dtype in rig.platform.dtypes():
            own = Rig(rig.platform, dtype)
            bound = float(exact.abs().max()) * logit_bound(dtype)
            crowded = own.actor(rows=rig.block + 7)
            for n in range(5):
                crowded.submit(str(n), Append(rig.prompt(1 + 9 * n, n + 2)), EndInput(), max_tokens=10)
            alone, batched = (_teacher_forced(stage, prompt, rest) for stage in (own.actor(), crowded))
            for actual, expected in ((alone, exact), (batched, exact), (batched, alone)):
                torch.testing.assert_close(actual, expected, atol=bound, rtol=0)

    def test_tokens_in_the_served_dtype_are_the_references_best_despite_hits_and_preemption(self, rig: Rig) -> None:
        own = Rig(rig.platform, rig.platform.dtypes()[0])
        stage, shared = own.actor(blocks=5), rig.prompt(rig.block).token_ids
        prompts = [TokenInputs(shared + rig.prompt(rig.block - 3 - n, n + 1).token_ids) for n in range(3)]
        for n, prompt in enumerate(prompts):
            stage.submit(str(n), Append(prompt), EndInput(), max_tokens=10)
            stage.step()
        stage.drain()
        assert stage.runner.load().preemptions and stage.finish("2").usage.cached_tokens == rig.block
        for n, prompt in enumerate(prompts):
            tokens = stage.tokens(str(n))
            logits = _exact(TokenInputs(prompt.token_ids + tokens[:-1]), [])[-len(tokens) :]
            shortfall = logits.amax(1) - logits[range(len(tokens)), tokens]
            assert shortfall.max() <= logits.abs().max() * logit_bound(own.dtype)

    def test_talker_waits_for_late_embeddings_and_replays_them_after_preemption(self, rig: Rig) -> None:
        lines, prompt = rig.noise(rig.block, 5), rig.prompt(rig.block - 2)
        expected = rig.alone(Append(prompt, {"lines": lines}), max_tokens=len(lines) + 1)
        assert expected != rig.alone(prompt, max_tokens=len(lines) + 1)
        stage = rig.actor(blocks=4)
        stage.submit("talker", Append(prompt, {"lines": lines[:5]}), max_tokens=len(lines) + 1)
        stage.drain()
        assert (stage.tokens("talker"), stage.holds()) == (expected[:6], (1, 2))
        stage.submit("hog", Append(rig.prompt(2 * rig.block, seed=1)), EndInput(), max_tokens=rig.block + 2)
        stage.drain()
        assert stage.runner.load().preemptions == 1
        stage.update("talker", *(Snapshot({"lines": line[None]}) for line in lines[5:]), EndInput())
        stage.drain()
        assert stage.tokens("talker") == expected
