"""`VllmStage` against omnirt's own runner on the same tiny weights, saved for vLLM as a type that we do not run."""

import json
import threading
from collections import defaultdict

import psutil
import pytest
import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import ConfigError, EngineError
from omnirt.models.causal_lm.tiny import write_decoder
from omnirt.pipelines.base import StageSetup
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import Function, Tools
from omnirt.protocol.outputs import ToolCallDelta
from omnirt.protocol.sampling import ReasoningFormat
from omnirt.protocol.stage import Append, EndInput, ReplacePrompt, Snapshot, TokenInputs
from omnirt.testing.driver import StageDriver
from omnirt.text.grammar.builder import build_constraint
from tests.support.vllm_processes import engine_of

CPU = load_platform("cpu")
CONTEXT = 300
SCHEDULER_CONFIG = SchedulerConfig(4, 128, CONTEXT, 64, graphs=False)
FIRST, SECOND = TokenInputs(list(range(40, 60))), TokenInputs(list(range(90, 97)))


class VllmDriver(StageDriver):
    def __init__(self, spec):
        self.woken = threading.Event()
        self.runner = spec.build(StageSetup(CPU, torch.float32, SCHEDULER_CONFIG, self.woken.set))
        self.outputs = defaultdict(list)

    def step(self):
        assert self.woken.wait(60), "the stage never woke its loop"
        self.woken.clear()
        self.complete(None)

    def drain(self):
        self.complete(None)
        while self.runner.stats().running:
            self.step()


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return str(write_decoder(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=None))


@pytest.fixture(scope="module")
def drivers(mistral, tmp_path_factory):
    ours = build_pipeline(ModelSources(str(write_decoder(tmp_path_factory.mktemp("llama"), "llama")))).stages[0]
    spec = build_pipeline(ModelSources(mistral, vllm={0: {}})).stages[0]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (CPU.worker_environment() | spec.environment()).items():
            patch.setenv(name, value)
        vllm = VllmDriver(spec)
    yield vllm, StageDriver(ours.load(CPU, torch.float32), CPU, SCHEDULER_CONFIG, torch.float32)
    vllm.runner._client._llm.shutdown()  # In a worker, the reaper sees to this.


@pytest.fixture
def stages(drivers):
    for driver in drivers:
        driver.outputs.clear()
    return drivers


def run(stage, *updates, name="a", **sampling):
    stage.submit(name, *updates, EndInput(), **{"max_tokens": 24, **sampling})
    stage.drain()
    return stage.tokens(name)


def summarize(stage, name="a"):
    """Return all that a consumer sees, regardless of how it was split into outputs."""
    events = []
    for output in stage.outputs[name]:
        events += [(output.epoch, item.text, item.token_id) for item in output.items]
        events += [output.end] if output.end else []
    finish = stage.finish(name)
    return events, finish.reason, finish.usage.prompt_tokens, finish.usage.generated_tokens


@pytest.mark.parametrize(
    "sampling",
    [
        {"repetition_penalty": 0.3},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -2.0},
        {"logit_bias": {70: 2.0, 71: 2.0}},
        {"logit_bias": {2: 100.0}, "min_tokens": 5},
        {"logit_bias": {2: 100.0}, "ignore_eos": True},
        {"logit_bias": {70: 100.0}, "stop_token_ids": (70,)},
        {"logit_bias": {70: 100.0}, "stop": ("ddd",)},
        {"max_tokens": 1},
    ],
    ids=str,
)
def test_setting_changes_the_answer_as_on_our_runner(stages, sampling):
    vllm, ours = stages
    for stage in stages:
        assert run(stage, Append(FIRST), **sampling) != run(stage, Append(FIRST), name="plain")
    assert summarize(vllm) == summarize(ours) and summarize(vllm, "plain") == summarize(ours, "plain")
    assert vllm.finish("a").usage == ours.finish("a").usage


def test_seed_repeats_a_sample_and_each_filter_can_make_it_greedy(stages):
    vllm, _ = stages
    greedy = run(vllm, Append(FIRST))
    seeds = [2**64 - 1, 2**64 - 1, 7]
    one, same, other = (run(vllm, Append(FIRST), name=str(n), temperature=1.0, seed=s) for n, s in enumerate(seeds))
    assert greedy != one == same != other
    for cut, value in {"top_k": 1, "top_p": 1e-6, "min_p": 1.0}.items():
        assert run(vllm, Append(FIRST), name=cut, temperature=1.0, seed=7, **{cut: value}) == greedy


@pytest.mark.parametrize("alternatives", [0, 3])
def test_logprobs_are_the_models_own_even_for_a_forced_token(stages, alternatives):
    for stage in stages:
        run(stage, Append(FIRST), logprobs=alternatives, logit_bias={70: 100.0}, max_tokens=4)
    for got, expected in zip(*([item.logprob for item in stage.items("a")] for stage in stages), strict=True):
        assert (got.token_id, got.logprob) == (70, pytest.approx(expected.logprob, abs=1e-3))
        assert list(dict(got.alternatives)) == list(dict(expected.alternatives))
        assert dict(got.alternatives) == pytest.approx(dict(expected.alternatives), abs=1e-3)


@pytest.mark.parametrize("sampling", [{}, {"logit_bias": {2: 100.0}, "min_tokens": 3}], ids=["cut", "stopped"])
def test_appends_are_answered_in_turn_with_the_history(stages, sampling):
    for stage in stages:
        run(stage, Append(FIRST), Snapshot(), Append(), Append(SECOND), Append(FIRST), **sampling)
    assert summarize(stages[0]) == summarize(stages[1])
    assert sum(bool(output.end) for output in stages[0].outputs["a"]) == 3


def test_replaced_prompt_starts_an_epoch_and_fences_the_old_answer(stages):
    vllm, ours = stages
    vllm.submit("a", Append(FIRST), Append(FIRST), EndInput(), max_tokens=200, ignore_eos=True)
    vllm.woken.clear()
    assert vllm.woken.wait(60)  # Tokens of the old prompt now wait to be polled.
    vllm.update("a", ReplacePrompt(SECOND), EndInput())
    vllm.drain()
    assert {output.epoch for output in vllm.outputs["a"]} == {1} and not vllm.outputs["a"][0].items
    assert vllm.tokens("a") == run(ours, Append(SECOND), max_tokens=200, ignore_eos=True)
    assert vllm.finish("a").usage.generated_tokens == 200


@pytest.mark.parametrize("tag_tokens", [{}, {"<tool_call>": 0, "</tool_call>": 1}], ids=["spelled", "tokens"])
def test_required_call_is_the_same_as_on_our_runner_after_a_replaced_prompt(stages, tag_tokens):
    tools = Tools(
        [Function("set", "", {"properties": {"on": {"type": "boolean"}}, "required": ["on"]})], forced_function="set"
    )
    texts = {token: tag for tag, token in tag_tokens.items()}
    for stage in stages:
        stage.submit(
            "a",
            Append(SECOND),
            constraint=build_constraint(tools, None, ReasoningFormat(), tag_tokens),
            special_tags=texts,
        )
        while len(stage.tokens("a")) < 3:
            stage.step()
        stage.update("a", ReplacePrompt(FIRST), EndInput())
        stage.drain()
        pieces = [item for item in stage.items("a", 1) if isinstance(item, ToolCallDelta)]
        assert (pieces[0].name, stage.finish("a").reason) == ("set", "stop")
        assert json.loads("".join(piece.arguments for piece in pieces)) in ({"on": True}, {"on": False})
    assert stages[0].items("a", 1) == stages[1].items("a", 1)


@pytest.mark.parametrize("schema", [None, {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 3}])
def test_text_or_json_beside_a_tool_is_the_same_as_on_our_runner(stages, schema):
    tools = Tools([Function("f")], "none" if schema else "auto")
    constraint = build_constraint(tools, schema, ReasoningFormat(), {"<tool_call>": 0})
    for stage in stages:
        assert run(stage, Append(FIRST), constraint=constraint) != run(stage, Append(FIRST), name="plain")
    assert stages[0].items("a") == stages[1].items("a")


def test_abort_gives_the_counts_so_far_and_nothing_follows_it(stages):
    vllm, ours = stages
    vllm.submit("gone", Append(FIRST), ignore_eos=True)
    while not vllm.tokens("gone"):
        vllm.step()
    tokens, usage = vllm.tokens("gone"), vllm.runner.abort("gone")
    assert run(vllm, Append(SECOND)) == run(ours, Append(SECOND))
    assert vllm.tokens("gone") == tokens and (usage.prompt_tokens, usage.generated_tokens) == (20, len(tokens))
    assert vllm.runner.abort("gone") is None


def test_repeated_prompt_is_counted_as_cached(stages):
    vllm, _ = stages
    for name in ("cold", "warm"):
        run(vllm, Append(TokenInputs(list(range(3, 203)))), name=name, max_tokens=1)
    cold, warm = vllm.finish("cold").usage, vllm.finish("warm").usage
    assert (cold.cached_tokens, cold.computed_tokens) == (0, 200)
    assert 0 < warm.cached_tokens == 200 - warm.computed_tokens


def test_context_that_fills_or_is_too_small_ends_the_request(stages):
    vllm, _ = stages
    endless = {"max_tokens": None, "min_tokens": 10**6, "ignore_eos": True}
    assert len(run(vllm, Append(TokenInputs([50] * (CONTEXT - 9))), name="fills", **endless)) == 9
    assert run(vllm, Append(TokenInputs([50] * CONTEXT)), name="full") == []
    assert run(vllm, Append(TokenInputs([50] * (CONTEXT + 1))), name="long") == []
    assert {vllm.finish(name).reason for name in ("fills", "full", "long")} == {"context_full"}


@pytest.mark.parametrize(
    ("inputs", "sampling", "cause"),
    [
        (TokenInputs([10**6]), {}, "out of vocabulary"),
        (FIRST, {"logprobs": 21}, "logprobs"),
        (FIRST, {"logit_bias": dict.fromkeys(range(1025), 1.0)}, "at most 1024"),
        (FIRST, {"stop_token_ids": tuple(range(130)), "min_tokens": 1}, "at most 120"),
    ],
)
def test_bad_request_fails_alone(stages, inputs, sampling, cause):
    vllm, ours = stages
    vllm.submit("bad", Append(inputs), EndInput(), **sampling)
    assert run(vllm, Append(FIRST)) == run(ours, Append(FIRST))
    assert vllm.finish("bad").reason == "invalid" and cause in vllm.finish("bad").message


@pytest.mark.parametrize(
    ("arguments", "device", "cause"),
    [
        ({"blok_size": 32}, "cpu", "^blok_size is neither .*; did you mean block_size"),
        ({"kv_cache_dtype": "int3"}, "cpu", "^vLLM did not start: .*cache_dtype.*int3"),
        ({}, "meta", "^the installed vLLM runs on cpu; install its build for"),
    ],
)
def test_what_vllm_cannot_start_with_is_named(drivers, mistral, monkeypatch, arguments, device, cause):
    spec = build_pipeline(ModelSources(mistral, vllm={0: arguments})).stages[0]
    monkeypatch.setattr(type(CPU), "device", torch.device(device))
    with pytest.raises(ConfigError, match=cause):
        spec.build(StageSetup(CPU, torch.float32, SCHEDULER_CONFIG, lambda: None))


def test_engine_that_stalls_during_a_generation_is_an_error(stages, monkeypatch):
    vllm, _ = stages
    monkeypatch.setattr(vllm.runner, "_stall_timeout_s", 0)
    vllm.runner.poll()  # An idle engine is not stalled.
    (engine := engine_of(psutil.Process())).suspend()
    vllm.submit("a", Append(FIRST), EndInput())
    with pytest.raises(EngineError, match="made no progress"):
        for _ in range(100):
            vllm.runner.poll()
    vllm.runner.abort("a")
    engine.resume()


def test_engine_that_dies_while_idle_wakes_the_loop(stages):
    vllm, _ = stages
    engine_of(psutil.Process()).kill()
    with pytest.raises(EngineError, match="engine process died"):
        while True:
            vllm.step()
