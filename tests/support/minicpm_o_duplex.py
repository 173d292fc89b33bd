"""Calls with MiniCPM-o through its real stages in this process, and the checks that hold on every device."""

import json
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import torch
from safetensors import safe_open

from omnirt.models.minicpm_o import duplex_floor
from omnirt.models.minicpm_o.code2wav_config import SILENCE
from omnirt.models.minicpm_o.config import Token
from omnirt.models.minicpm_o.duplex import THINKER_SAMPLING, MiniCpmDuplex
from omnirt.pipelines.registry import Sources, open_pipeline
from omnirt.protocol.inputs import AudioInput, DuplexConfig, ImageInput
from omnirt.protocol.stage import (
    Append,
    AudioChunk,
    EndInput,
    EndTurn,
    Frames,
    ReplacePrompt,
    SamplingParams,
    Snapshot,
    StageMetadata,
    TextDelta,
)
from omnirt.protocol.worker import AddRequest
from tests.support.local_pipeline import Routed
from tests.support.paths import DATA

THINKER, TALKER, CODE2WAV = range(3)
FRAMES = {3: 1, 17: 2, 31: 1}  # by unit, in the recorded calls
BEGINS = [Token.SPEAK, 1000, 2000, Token.CHUNK_EOS]
GOES_ON = [Token.LISTEN, 3000, Token.CHUNK_EOS]
ENDS = [Token.SPEAK, Token.TURN_EOS, Token.CHUNK_EOS]
ENDS_NOTHING = [Token.TURN_EOS, Token.CHUNK_EOS]

brief_units = mock.patch.object(duplex_floor, "UNIT_TOKENS", 4)  # Each draw from this vocabulary is dear.


def second(seed, unit):
    rng, time = np.random.default_rng([seed, unit]), np.arange(16000) / 16000
    tone = 0.3 * rng.random() * np.sin(2 * np.pi * rng.uniform(100, 3000) * time)
    return (tone + 0.05 * rng.random() * rng.standard_normal(16000)).astype(np.float32)


def frame(seed):
    return np.random.default_rng(seed).integers(0, 256, (20, 200, 3), np.uint8)


@cache
def loaded(folder, platform):
    pipeline = open_pipeline(Sources(str(folder)))
    return pipeline, [spec.load(platform, torch.float32) for spec in pipeline.stages]


class Calls(Routed):
    def __init__(self, folder, platform, **options):
        self.pipeline, models = loaded(folder, platform)
        super().__init__(self.pipeline, platform, torch.float32, models, **{"graphs": False} | options)
        self.outputs, self.windows, self._calls = defaultdict(list), [], {}
        update = self.stages[CODE2WAV].update
        self.stages[CODE2WAV].update = lambda name, given: (self.windows.append(given), update(name, given))

    def _overheard(self, poll):
        outputs = super()._overheard(poll)
        stage = self.models.index(poll.__self__.model)
        for output in outputs:
            self.outputs[output.request_id, stage].append(output)
        return outputs

    def open(self, name, seed=1, voice="alloy", thinker=(), heard=None, instructions="", context=1024, **terms):
        """With `heard`, the call is for text alone, and has that recording in its prefix."""
        opening = DuplexConfig(instructions, voice, context, **terms)
        # The tiny talker would seldom end a turn by itself.
        talker = SamplingParams(0.8, repetition_penalty=1.05, seed=seed, logit_bias={6561: 6.0})
        sampling = [SamplingParams(**THINKER_SAMPLING | dict(thinker), seed=seed), talker, SamplingParams(seed=seed)]
        call = self.pipeline.duplex(opening, sampling)
        if heard is not None:
            call = MiniCpmDuplex(self.pipeline.stages[THINKER], opening, heard, call.stage_requests[:1])
        self._calls[name] = [call, seed, 0]
        self._router.expect(AddRequest(name, call.stage_requests))
        self._router.begin(
            name, *(self.models[hop.stage].prepare(hop.prepare) for hop in call.stage_requests if hop.prepare)
        )

    def hear(self, name, frames=0):
        call, seed, unit = self._calls[name]
        self._calls[name][2] += 1
        pictures = [ImageInput(frame(unit + n)) for n in range(frames)]
        self._router.feed(name, call.unit(AudioInput(second(seed, unit)), pictures))
        self._router.feed(name, EndTurn())

    def interrupt(self, name):
        self._router.feed(name, self._calls[name][0].interrupt())

    def end(self, name):
        self._router.feed(name, EndInput())

    def close(self, name):
        self._router.abort(name)

    def say(self, name, *units, stages=()):
        """Units in which the thinker draws these tokens."""
        for tokens in units:
            with self.drawing(iter(tokens)):
                self.hear(name)
                self.drain(*stages)

    @contextmanager
    def drawing(self, tokens):
        with mock.patch.object(self.models[THINKER], "double_draw", lambda logits, dice: lambda: [next(tokens)]):
            yield
        assert next(tokens, None) is None

    def request(self, name, stage=THINKER):
        return self.stages[stage]._requests[name]

    def of(self, name, stage, kind):
        return [item for output in self.outputs[name, stage] for item in output.items if isinstance(item, kind)]

    def sent_windows(self):
        return [each.payload for each in self.windows if isinstance(each, Snapshot) and each.payload]


def assert_call_is_the_makers(folder, platform, kind, graphs=False):
    with safe_open(DATA / "minicpm_o/duplex.safetensors", "pt") as file:
        recorded, states = json.loads(file.metadata()[kind]), file.get_tensor(kind)
    calls, said = Calls(folder, platform, context=2048, graphs=graphs), []
    if kind == "sampled":
        calls.open("call", 2, None, heard=np.concatenate([second(99, 0), second(99, 1)]), listens=2, context=2048)
    else:
        calls.open("call", 2, None, {"temperature": 0}, instructions="Be brief.")
    for number, unit in enumerate(recorded):
        calls.outputs.clear()
        calls.hear("call", FRAMES.get(number, 0))
        calls.drain()
        history = calls.request("call").history.token_ids
        said += unit["tokens"]
        assert history[len(history) - len(unit["tokens"]) + 2 :] == unit["tokens"][:-2], number
        assert calls.request("call").state.call.floor._unfed == unit["tokens"][-2:], number
        assert "".join(text.text for text in calls.of("call", THINKER, TextDelta)) == unit["text"]
        cues = [cue.payload for cue in calls.of("call", THINKER, StageMetadata)]
        assert [(cue["tokens"], cue["turn_end"]) for cue in cues] == [(unit["spoken"], unit["ends"])][unit["listens"] :]
        for cue in cues:
            expected, states = states[: len(cue["tokens"])], states[len(cue["tokens"]) :]
            torch.testing.assert_close(cue["states"], expected, atol=2e-3, rtol=0)
    return said


def assert_repeated_turn_end_replays_nothing(folder, platform, running):
    calls = Calls(folder, platform)
    calls.open("call")
    stages = () if running else (THINKER, TALKER)
    calls.say("call", BEGINS, ENDS, stages=stages)
    assert calls.stages[CODE2WAV].load().running == running
    spoken = calls.sent_windows()
    assert [(each["epoch"], each["sequence"]) for each in spoken] == [(0, n) for n in range(len(spoken))]
    assert spoken[-1]["last"] and len(spoken) > 1

    calls.stages[TALKER].update("call", Append(payload={"duplex": True, "turn": 0, "last": True}))
    calls.drain(*stages)
    calls.say("call", ENDS_NOTHING, stages=stages)
    assert calls.windows.count(Snapshot()) == 2
    calls.drain()
    assert len(calls.of("call", CODE2WAV, AudioChunk)) == len(spoken) and not calls.stages[CODE2WAV].backlog("call")
    assert sum(output.turn is not None for output in calls.outputs["call", CODE2WAV]) == 3

    calls.say("call", BEGINS)
    (first,) = calls.sent_windows()[len(spoken) :]
    assert (first["epoch"], first["sequence"]) == (1, 0) and len(calls.of("call", CODE2WAV, AudioChunk)) == len(
        spoken
    ) + 1


def assert_new_turn_replaces_the_talkers(folder, platform, in_flight):
    def cut_off(calls):
        calls.interrupt("call")
        calls.say("call", [], BEGINS, stages=[THINKER])

    def last_turn(calls):
        calls.outputs.clear()
        calls.drain()
        return torch.cat([each.data for each in calls.of("call", TALKER, Frames)]), calls.of(
            "call", CODE2WAV, AudioChunk
        )

    calls, unhurried = Calls(folder, platform), Calls(folder, platform)
    for each in (calls, unhurried):
        each.open("call")
        each.say("call", BEGINS)
        each.say("call", GOES_ON, stages=[THINKER])
    unhurried.drain()
    cut_off(unhurried)

    talker, request = calls.stages[TALKER], calls.request("call", TALKER)
    for _ in range(0 if in_flight else 5):
        calls.step(TALKER)
    if in_flight:
        talker.run_step(step := talker.start_step())
        assert request.allocation.encoded and step[0].output.items
    old, epoch = request.allocation, request.epoch
    with mock.patch.object(talker._kv_cache_manager, "free", wraps=talker._kv_cache_manager.free) as free:
        cut_off(calls)
        if in_flight:
            assert talker.load().blocks_used and not free.called
            talker.finish_step(step)
        assert not (talker.load().blocks_used or talker.load().running or old.encoded)
        (codes, (audio,)), (expected, (wanted,)) = last_turn(calls), last_turn(unhurried)
    free.assert_called_once_with(old)
    assert request.epoch == epoch + 2 and codes.equal(expected)  # the interruption, and the new turn
    torch.testing.assert_close(audio.samples, wanted.samples, atol=1e-4, rtol=0)
    window = calls.sent_windows()[-1]
    assert (window["epoch"], window["sequence"], window["codes"]) == (1, 0, [SILENCE] * 3 + codes.tolist())
    assert sum(isinstance(update, ReplacePrompt) for update in calls.windows) == 3
    calls.close("call")
    assert calls.idle()


@brief_units
def assert_four_calls_equal_each_alone(folder, platform, units):
    def run(*seeds):
        calls = Calls(folder, platform)
        for seed in seeds:
            voice = calls.pipeline.voices()[seed % 2]
            calls.open(str(seed), seed, voice)
        for unit in range(units):
            for seed in seeds:
                calls.hear(str(seed), frames=unit == seed % 2 == 1)
            calls.drain()
        for seed in seeds:
            calls.end(str(seed))
        calls.drain()
        assert calls.idle()
        return calls

    seeds = 1, 2, 3, 12  # whose first words all differ
    hearing = loaded(folder, platform)[1][THINKER].hearing
    with mock.patch.object(hearing, "stream", wraps=hearing.stream) as stream:
        together = run(*seeds)
    assert max(len(call.args[0]) for call in stream.call_args_list) == 4
    for name in map(str, seeds):
        alone = run(int(name))
        assert together.tokens(name) == alone.tokens(name) and together.codes(name) == alone.codes(name)
        torch.testing.assert_close(together.audio(name), alone.audio(name), atol=1e-3, rtol=0)
    assert all(len({tuple(said(str(seed))) for seed in seeds}) == 4 for said in (together.tokens, together.codes))
