"""A driver for MiniCPM-o's talker, with the test in the thinker's place, and the checks for every platform."""

import weakref
from functools import cache
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file

from omnirt.core.scheduler import SchedulerConfig
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.minicpm_o.payloads import TalkerTurnEnd
from omnirt.models.minicpm_o.talker.spec import TalkerSpec
from omnirt.protocol.outputs import Finish, Frames, StageMetadata, StageOutput, TextDelta
from omnirt.protocol.payload import from_payload
from omnirt.runner.input_processor import StageFeeder
from omnirt.testing.driver import StageDriver
from tests.support.paths import DATA

RECORDED = load_file(DATA / "minicpm_o/talker.safetensors")
EOS = 6561
BRIEF, ENDLESS = {EOS: 100.0}, {EOS: -100.0}  # biases: EOS whenever it is allowed, and never


def thinker_tokens(seed, count):
    """Tokens, and the thinker's states for them."""
    random = np.random.default_rng(seed)
    tokens = random.integers(0, 151643, count).tolist()
    return {"tokens": tokens, "states": torch.from_numpy(random.random((count, 128), dtype=np.float32) * 4 - 2)}


def answer(seed, count, epoch=0):
    """The thinker's outputs in turn mode."""
    tokens, states = thinker_tokens(seed, count).values()
    items = [
        StageMetadata({"tokens": [token], "states": state[None]}) for token, state in zip(tokens, states, strict=True)
    ]
    outputs = [StageOutput("", epoch, [item, TextDelta("a", 0)]) for item in items]
    return [*outputs, StageOutput("", epoch, end="stop", turn=Finish("stop"))]


def unit(payload, turn, ends=False, epoch=0):
    return StageOutput(
        "", epoch, [StageMetadata(payload | {"turn": turn, "turn_end": ends})], "stop", turn=Finish("stop")
    )


def turn(seed, sizes, number=0, epoch=0):
    """The thinker's outputs for a duplex turn whose units have these numbers of tokens."""
    return [unit(thinker_tokens([seed, n], size), number, n == len(sizes) - 1, epoch) for n, size in enumerate(sizes)]


class LoadedTalker:
    def __init__(self, folder, platform):
        self.spec, self.platform = TalkerSpec(Checkpoint(str(folder))), platform
        self.model = self.spec.load(platform, torch.float32)

    def stage(self, requests=8, max_tokens_per_step=256, context=1024, blocks=None):
        blocks = blocks or 4 * -(-context // self.platform.block_size)
        return TalkerDriver(self, SchedulerConfig(requests, max_tokens_per_step, context, blocks))

    def alone(self, outputs, options=None, context=1024, **sampling):
        (stage := self.stage(context=context)).open("a", options, **sampling)
        stage.feed_and_drain("a", outputs)
        return stage


class TalkerDriver(StageDriver):
    def __init__(self, talker, scheduler_config):
        super().__init__(talker.model, talker.platform, scheduler_config, torch.float32)
        self._spec, self._feeders = talker.spec, {}

    def open(self, name, options=None, **sampling):
        """Sampling parameters default to the model's own."""
        self._feeders[name] = StageFeeder(self._spec.input_processor(options or {"duplex": False}))
        self.submit(name, **{"seed": 1, **self._spec.default_sampling(), **sampling})

    def feed(self, name, *outputs):
        for output in outputs:
            self.update(name, *self._feeders[name].feed(output))

    def feed_and_drain(self, name, outputs):
        for output in outputs:
            self.feed(name, output)
            self.drain()

    def codes(self, name, epoch=None):
        return [code for item in self.items(name, epoch) if isinstance(item, Frames) for code in item.data.tolist()]

    def turn_ends(self, name):
        return [
            from_payload(item.payload, TalkerTurnEnd).turn
            for item in self.items(name)
            if isinstance(item, StageMetadata)
        ]

    def turns(self, name):
        return [output.turn for output in self.outputs[name] if output.turn]

    def lengths(self, name):
        return [each.usage.generated_tokens for each in self.turns(name)]


DUPLEX = {"duplex": True}


def assert_batch_matches_the_reference(talker):
    stage, units = talker.stage(), turn(3, [4, 0, 19, 3])
    stage.open("answer", temperature=0)
    stage.open("call", DUPLEX, temperature=0)
    stage.feed("answer", *answer(7, 23))
    stage.feed("call", *units[:2])
    stage.drain()
    assert stage.codes("answer") == RECORDED["answer23.codes"].tolist()
    assert stage.codes("call") == RECORDED["call.codes"][: RECORDED["call.lengths"][:2].sum()].tolist()


MOMENTS = ["encoded", "encoding", "running", "in a step", "unsent"]
_NEW_TURN, _SAMPLING = unit(thinker_tokens(5, 6), 1), {"logit_bias": ENDLESS}


@cache
def _new_turn_alone(talker):
    return talker.alone([_NEW_TURN], DUPLEX, **_SAMPLING)


def assert_new_turn_replaces_the_old(talker, moment):
    """The old turn has a second unit waiting. Its first takes three steps to prefill."""
    expected = _new_turn_alone(talker)
    stage, encoded, encode = talker.stage(max_tokens_per_step=8), [], talker.model.encode

    def encoding(media):
        outputs = encode(media)
        encoded.extend(map(weakref.ref, outputs))
        return outputs

    stage.open("a", DUPLEX, **_SAMPLING)
    stage.feed("a", *turn(11, [19, 3, 1])[:2])
    with mock.patch.object(talker.model, "encode", encoding):
        stage.step({"encoding": 0, "encoded": 1}.get(moment, 4))
        step = stage.runner.start_step() if moment in ("encoding", "in a step", "unsent") else None
        if step:
            stage.runner.run_step(step)
    if moment == "unsent":
        stage.runner.finish_step(step)
        step = None
    held, sent = stage.slots_and_blocks(), stage.codes("a")
    assert held[0] == 1 and held[1] > 0 and len(encoded) == 1 and not stage.turns("a")
    assert len(sent) == (0 if moment.startswith("encod") else 2)
    assert (encoded[0]() is not None) == moment.startswith("encod")

    stage.feed("a", _NEW_TURN)
    assert stage.slots_and_blocks() == (held if step else (0, 0))  # What a step uses is freed when it returns.
    if step:
        stage.runner.finish_step(step)
    assert stage.slots_and_blocks() == (0, 0) and encoded[0]() is None
    stage.drain()
    assert stage.codes("a", epoch=1) == sent and stage.codes("a", epoch=2) == expected.codes("a") != []
    assert [each.usage for each in stage.turns("a")] == [each.usage for each in expected.turns("a")]
    stage.runner.abort("a")
    assert stage.slots_and_blocks() == (0, 0)


def assert_rollover_is_a_policy(talker):
    """Three units of 30 positions, in a context of 70."""
    units, sampling = turn(0, [4, 4, 4, 4])[:3], {"temperature": 0, "logit_bias": ENDLESS}
    stage, slides, slide = talker.stage(context=70), [], talker.model.slide
    for name in ("off", "on"):
        stage.open(name, DUPLEX | {"rollover": name == "on"}, **sampling)
        stage.feed(name, *units)
    with mock.patch.object(talker.model, "slide", lambda *args: slides.append(remainder := slide(*args)) or remainder):
        stage.drain()
    codes = stage.codes("on")
    assert stage.finish("off").reason == "context_full" and stage.codes("off") == codes[:56]
    assert stage.lengths("on") == [25] * 3 and [each.usage.prompt_tokens for each in stage.turns("on")] == [5] * 3
    refused, remainder = slides
    before, new = (output.items[0].payload for output in units[1:])
    conditions = [[EOS + 1 + token for token in (*each["tokens"], 151687)] for each in (before, new)]
    assert refused is None and remainder.token_ids == [*conditions[0], *codes[25:50], *conditions[1], *codes[50:56]]
    assert [(item.offset, item.data.tolist()) for item in remainder.media] == [
        (0, before["states"].tolist()),
        (30, new["states"].tolist()),
    ]
    stage.runner.abort("on")
    assert stage.slots_and_blocks() == (0, 0)
