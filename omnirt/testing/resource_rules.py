"""The rules about what a request holds and is charged: the context's end, the counts, and the one way out."""

import pytest
import torch

from omnirt.protocol.stage import (
    Append,
    EndInput,
    Frames,
    HiddenStates,
    MultiModalItem,
    Progress,
    ReplacePrompt,
    Snapshot,
    TokenInputs,
    Update,
    Usage,
)
from omnirt.testing.probes import Denoiser, Vocoder
from omnirt.testing.rig import Rig


class ResourceRules:
    def test_full_context_ends_the_request_with_its_reason(self, rig: Rig) -> None:
        stage, prompt = rig.actor(context=20), rig.prompt(15)
        stage.submit("grows", Append(prompt), EndInput(), max_tokens=50)
        stage.submit("too long", Append(rig.prompt(21)), EndInput())
        stage.drain()
        assert (stage.tokens("grows"), stage.tokens("too long")) == (rig.alone(prompt, max_tokens=6), [])
        for name in ("grows", "too long"):
            assert stage.finish(name).reason == "context_full"
            assert stage.finish(name).message == "21 tokens do not fit in the context of 20"

    def test_declared_policy_slides_a_full_context(self, rig: Rig) -> None:
        stage, prompt = rig.actor(context=20), rig.prompt(15)
        stage.model.window = 8
        stage.submit("a", Append(prompt), EndInput(), hidden_from=0, max_tokens=12)
        stage.drain()
        assert len(stage.hidden("a")) == 15 + 11
        tokens = stage.tokens("a")
        assert tokens[6:] == rig.alone(TokenInputs((prompt.token_ids + tokens[:6])[-8:]), max_tokens=6)

    def test_counts_are_true_cold_and_on_a_prefix_hit(self, rig: Rig) -> None:
        stage, length = rig.actor(rows=rig.block + 1), 3 * rig.block
        for name in ("cold", "warm"):
            stage.submit(name, Append(rig.prompt(length)), EndInput(), max_tokens=5)
            stage.drain()
        assert stage.finish("cold").usage == Usage(length, 0, length + 4, 5)
        assert stage.finish("warm").usage == Usage(length, 2 * rig.block, rig.block + 4, 5)
        assert stage.tokens("warm") == stage.tokens("cold")

    def test_preempted_request_is_not_counted_twice_and_answers_the_same(self, rig: Rig) -> None:
        stage, length, count = rig.actor(blocks=5), rig.block + 2, 2 * rig.block
        for seed in range(2):
            stage.submit(str(seed), Append(rig.prompt(length, seed, picture=seed)), EndInput(), max_tokens=count)
        stage.drain()
        assert stage.runner.load().preemptions
        for seed in range(2):
            usage = stage.finish(str(seed)).usage
            assert (usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens) == (length, 0, count)
            assert stage.tokens(str(seed)) == rig.alone(rig.prompt(length, seed, picture=seed), max_tokens=count)
        assert stage.finish("0").usage.computed_tokens == length + count - 1 < stage.finish("1").usage.computed_tokens

    def test_stage_without_tokens_counts_none(self, rig: Rig) -> None:
        stage = rig.stepwise(Vocoder())
        stage.submit("a", Snapshot({"codes": [1]}), EndInput())
        stage.drain()
        assert stage.finish("a").usage == Usage(0, 0, 0, 0)

    def test_prefix_is_shared_only_when_the_media_is_the_same(self, rig: Rig) -> None:
        stage, length = rig.actor(), 2 * rig.block + 4
        for name, picture in (("first", 1), ("other", 2), ("same", 1)):
            stage.submit(name, Append(rig.prompt(length, picture=picture)), EndInput(), max_tokens=6)
            stage.drain()
        assert [stage.finish(name).usage.cached_tokens for name in ("other", "same")] == [0, 2 * rig.block]
        assert stage.tokens("same") == stage.tokens("first") != stage.tokens("other")

    def test_replaced_prompt_reuses_the_kv_that_it_shares_and_leaves_the_rest_uncached(self, rig: Rig) -> None:
        stage, old = rig.actor(), rig.prompt(2 * rig.block + 1)
        stage.submit("call", Append(old), max_tokens=1)
        stage.drain()
        stage.update("call", ReplacePrompt(TokenInputs([*old.token_ids[: rig.block], 0, 0])), EndInput())
        stage.submit("other", Append(old), EndInput(), max_tokens=1)
        stage.drain()
        assert [stage.finish(name).usage.cached_tokens for name in ("call", "other")] == [rig.block] * 2

    def test_hidden_states_arrive_once_despite_prefix_hits_and_preemption(self, rig: Rig) -> None:
        cold, tight, prompt = rig.actor(), rig.actor(blocks=6), rig.prompt(2 * rig.block + 4)
        tight.submit("primer", Append(prompt), EndInput(), max_tokens=1)
        tight.drain()
        tight.submit("older", Append(rig.prompt(rig.block, seed=1)), EndInput(), max_tokens=3 * rig.block)
        for stage in (cold, tight):
            stage.submit("a", Append(prompt), EndInput(), hidden_from=rig.block + 1, max_tokens=2 * rig.block)
            stage.drain()
        assert tight.runner.load().preemptions and tight.finish("a").usage.cached_tokens == rig.block
        assert next(item for item in tight.items("a") if isinstance(item, HiddenStates)).start == rig.block + 1
        assert len(cold.hidden("a")) == 3 * rig.block + 2
        torch.testing.assert_close(tight.hidden("a"), cold.hidden("a"), atol=1e-3, rtol=1e-3)

    @pytest.mark.parametrize("way", ["finish", "error", "abort", "abort in flight", "context full", "bad update"])
    def test_every_way_out_returns_blocks_slot_and_state(self, rig: Rig, way: str) -> None:
        stage, prompt = rig.actor(context=3 * rig.block), rig.prompt(2 * rig.block, picture=1)
        stage.submit(
            "a", Append(TokenInputs(prompt.token_ids, prompt.media, MultiModalItem(rig.noise(1, 0)))), max_tokens=3
        )
        stage.step(2)
        assert (stage.holds(), stage.model.states.alive, stage.model.encodings.alive) == ((1, 3), 1, 1)
        if way.startswith("abort"):
            step = stage.runner.start_step() if way.endswith("flight") else None
            stage.runner.abort("a")
            stage.complete(step)
            del step
        else:
            updates: dict[str, Update] = {
                "finish": EndInput(),
                "error": Append(rig.prompt(1), {"failing": True}),
                "context full": Append(rig.prompt(rig.block)),
                "bad update": Append(payload={"voice": 3}),
            }
            stage.update("a", updates[way])
            stage.drain()
            assert stage.finish("a").failed == (way in ("error", "bad update"))
        assert stage.runner.priority() is None
        assert (stage.holds(), stage.model.states.alive, stage.model.encodings.alive) == ((0, 0), 0, 0)

    def test_request_parked_between_answers_yields_its_place_and_resumes(self, rig: Rig) -> None:
        stage, turns = rig.actor(slots=1), [rig.prompt(rig.block + 2), rig.prompt(4, seed=1)]
        stage.submit("parked", Append(turns[0]), max_tokens=3)
        stage.drain()
        assert stage.holds() == (1, 2)
        stage.submit("new", Append(rig.prompt(3, seed=2)), EndInput(), max_tokens=3)
        stage.drain()
        assert stage.holds() == (0, 0)
        stage.update("parked", Append(turns[1]), EndInput())
        stage.drain()
        assert stage.tokens("parked") == rig.alone(*turns, max_tokens=3)

    def test_chunked_model_with_state_keeps_its_slot_between_updates(self, rig: Rig) -> None:
        stage = rig.stepwise(Vocoder(), slots=1)
        stage.model.keeps_slot = True
        for name in "ab":
            stage.submit(name, Snapshot({"codes": [1]}))
        stage.step(3)
        assert (stage.chunks("a"), stage.chunks("b")) == ([[1]], [])
        stage.update("a", EndInput())
        stage.drain()
        assert stage.chunks("b") == [[1]]

    def test_denoising_reports_each_step_and_stops_at_the_next_when_aborted(self, rig: Rig) -> None:
        stage = rig.stepwise(Denoiser())
        for name in ("kept", "dropped"):
            stage.submit(name, Append(payload={"latents": torch.tensor([8.0]), "steps": 3}), EndInput())
        stage.step(2)
        stage.runner.abort("dropped")
        stage.drain()
        *progress, result = stage.items("kept")
        assert (progress, stage.items("dropped")) == ([Progress(n, 3) for n in (1, 2, 3)], [Progress(1, 3)])
        assert isinstance(result, Frames) and result.data.tolist() == [1.0]
        assert stage.holds() == (0, 0)
