import gc
import shutil
from unittest import mock

import pytest
import torch

from omnirt.errors import ConfigError
from omnirt.models.common.token2wav.hift import HiFTDecoder
from omnirt.models.cosyvoice3.vocoder.tiny import write_vocoder
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.outputs import StageMetadata
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import EndInput, Snapshot
from omnirt.runner.stage import dummy_run
from tests.support import cosyvoice3_vocoder
from tests.support.cosyvoice3_vocoder import (
    AUDIO_BOUND,
    REAL_KERNELS,
    TOKEN_SAMPLES,
    VocoderDriver,
    assert_close,
    piece,
    spec_of,
)
from tests.support.paths import SHARED
from tests.support.sparse_checkpoints import MetaPlatform, listed_shapes, weights_read, write_meta_state_dict

REAL = SHARED / "models" / "cosyvoice3"
needs_real_layout = pytest.mark.skipif(not REAL.exists(), reason="the published config is not at hand")


@pytest.fixture(scope="module")
def cpu():
    return load_platform("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vocoder(tmp_path_factory.mktemp("vocoder"))


@pytest.fixture(scope="module")
def stage(folder, cpu):
    return VocoderDriver(folder, cpu)


def rewritten(folder, target, file, change):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    torch.save(change(torch.load(folder / file)), target / file)
    return target


def test_flow_and_hift_match_the_reference(tmp_path, cpu):
    cosyvoice3_vocoder.assert_matches_the_reference(tmp_path, cpu)


def test_a_streamed_batch_matches_one_shot_decodes_of_each_alone(stage):
    sizes = (20, 190), (7, 1), (25, 28), (0, 30), (49, 26)
    cosyvoice3_vocoder.assert_a_streamed_batch_matches_each_alone(stage, stage, sizes)
    assert [len(audio.samples) // 480 for audio in stage.items("0")] == [55, 100, 200, 25]


@torch.inference_mode()
def test_hift_has_no_seams_and_a_flat_cost(tmp_path, cpu):
    hift = spec_of(write_vocoder(tmp_path, **REAL_KERNELS)).load(cpu, torch.float32).hift
    mel = torch.randn(250, 80, generator=torch.Generator().manual_seed(0)) * 2
    ((whole, _),) = hift([(hift.empty_cache(), mel, True)])
    cache, chunks, cache_lengths = hift.empty_cache(), [], []
    for part in mel.split([2, 47, 1, 50, 50, 50, 50]):
        ((audio, cache),) = hift([(cache, part, cache.frames + len(part) == len(mel))])
        chunks.append(audio)
        cache_lengths.append(len(cache.mel))
    assert_close(torch.cat(chunks), whole, 2e-6)
    assert max(cache_lengths) == cache_lengths[1] < 48


def test_each_piece_is_spoken_as_if_alone_and_says_where_its_text_ends(stage):
    first, second = piece(0, 20, 35, text_end=11), piece(1, 9, 6, text_end=30)
    assert_close(stage.alone(first, second), torch.cat([stage.one_shot(first), stage.one_shot(second)]), AUDIO_BOUND)
    assert [(a.text_end, a.sample_rate) for a in stage.items("alone")] == [(None, 24000), (11, 24000), (30, 24000)]


def test_a_replaced_prompt_leaves_nothing_of_the_piece_before(stage):
    processor, after = stage.spec.input_processor({}), piece(1, 9, 6)
    stage.submit("replaced", *processor.push(piece(0, 20, 35)))
    stage.drain()
    stage.update("replaced", *processor.reset(), *processor.push(after), *processor.finish(), EndInput())
    stage.drain()
    assert len(stage.items("replaced", 0)) == 1
    assert_close(*(audio.samples for audio in stage.items("replaced", 1)), stage.one_shot(after), AUDIO_BOUND)


@pytest.mark.parametrize("hole", range(3))
def test_tokens_without_a_voice_fail_alone(stage, hole):
    pieces = {f"{hole} {seed}": piece(seed, 4, 3) for seed in range(3)}
    for index, (name, items) in enumerate(pieces.items()):
        if index == hole:
            stage.submit(name, Snapshot({"tokens": items[1].data, "count": 3}), EndInput())
        else:
            stage.say(name, items)
    stage.drain()
    del pieces[failed := f"{hole} {hole}"]
    assert "without the voice" in stage.finish(failed).message and not stage.items(failed)
    for name, items in pieces.items():
        assert_close(stage.audio(name), stage.one_shot(items), AUDIO_BOUND)


def test_a_batch_that_fails_late_is_retried_from_where_it_was(stage):
    pieces, real = [piece(seed, 20, 35) for seed in range(2)], HiFTDecoder.__call__

    def one_at_a_time(self, mel, *rest):
        if len(mel) > 1:
            raise torch.OutOfMemoryError
        return real(self, mel, *rest)

    with mock.patch.object(HiFTDecoder, "__call__", one_at_a_time):
        for name, items in zip("ab", pieces, strict=True):
            stage.say(name, items)
        stage.drain()
    for name, items in zip("ab", pieces, strict=True):
        assert_close(stage.audio(name), stage.one_shot(items), AUDIO_BOUND)


def test_a_chunk_that_would_swell_the_batch_waits_for_a_step_of_its_own(stage):
    pieces = {"a": piece(0, 5, 3), "long": piece(1, 380, 3), "b": piece(2, 9, 3)}
    for name, items in pieces.items():
        stage.say(name, items)
    stage.step()
    assert [name for name in pieces if stage.items(name)] == ["a", "b"]
    stage.drain()
    assert len(stage.audio("long")) == 3 * TOKEN_SAMPLES


def test_audio_depends_on_every_input_and_not_on_the_global_seed(folder, cpu, stage):
    (start, frames), (other, other_frames) = piece(0, 10, 12), piece(1, 10, 12)
    audio = stage.alone([start, frames])
    variants = [[StageMetadata(start.payload | {name: other.payload[name]}), frames] for name in start.payload]
    for items in ([start, other_frames], *variants):
        assert (stage.alone(items) - audio).abs().max() > 100 * AUDIO_BOUND
    with torch.random.fork_rng([]):
        state = torch.manual_seed(123).get_state()
        assert VocoderDriver(folder, cpu).alone([start, frames]).equal(audio)
        assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_the_tiny_checkpoint_is_voiced_and_unvoiced_and_neither_silent_nor_clipped(tmp_path, cpu, seed):
    stage, items = VocoderDriver(write_vocoder(tmp_path, seed), cpu), piece(0, 10, 25)
    voiced, audio = stage.model.hift.source.predict_f0(*stage.mels(items)) > 10, stage.alone(items)
    assert 0.1 < voiced.float().mean() < 0.9
    assert audio.std() > 0.01 and audio.abs().max() < 0.9


@pytest.mark.parametrize("dtype", cosyvoice3_vocoder.MEL_BOUNDS)
def test_half_precision_stays_close(folder, cpu, stage, dtype):
    cosyvoice3_vocoder.assert_half_precision_stays_close(VocoderDriver(folder, cpu, dtype), stage)


def test_an_overflow_is_an_error_and_not_noise(folder, tmp_path, cpu):
    name = "decoder.estimator.input_embed.proj.weight"
    loud = rewritten(folder, tmp_path, "flow.pt", lambda weights: weights | {name: weights[name] * 1e5})
    stage = VocoderDriver(loud, cpu, torch.float16)
    stage.say("a", piece(0, 4, 3))
    stage.drain()
    assert "use bfloat16 or float32" in stage.finish("a").message


def test_the_warm_up_runs_both_networks(stage):
    with mock.patch.object(HiFTDecoder, "__call__", autospec=True, side_effect=HiFTDecoder.__call__) as run:
        dummy_run(stage.runner, [stage.spec.warm_up_input()], SamplingParams(), 3)
    assert run.call_count == 1


def test_hift_loads_as_training_and_older_torch_save_it(folder, tmp_path, cpu, stage):
    def rename(name):
        name = name.replace("parametrizations.weight.original0", "weight_g")
        return "generator." + name.replace("parametrizations.weight.original1", "weight_v")

    older = rewritten(folder, tmp_path, "hift.pt", lambda weights: {rename(n): t for n, t in weights.items()})
    assert VocoderDriver(older, cpu).alone(piece(0, 4, 3)).equal(stage.alone(piece(0, 4, 3)))


@pytest.mark.parametrize(
    ("file", "name"), [("flow.pt", "decoder.estimator.transformer_blocks.1.attn.to_k.bias"), ("hift.pt", "ups.1.bias")]
)
def test_a_missing_or_misshapen_weight_is_named(folder, tmp_path, cpu, file, name):
    for change, cause in (
        (lambda weights: {key: weights[key] for key in weights if key != name}, f"lacks the weight {name}"),
        (lambda weights: weights | {name: torch.zeros(3)}, rf"{name} of .* is \[3\]"),
    ):
        with pytest.raises(ConfigError, match=cause):
            spec_of(rewritten(folder, tmp_path, file, change)).load(cpu, torch.float32)


def hollow(folder, prefix=""):
    shutil.copy(REAL / "cosyvoice3.yaml", folder)
    flow, hift = (listed_shapes(REAL / "keys.tsv", file) for file in ("flow.pt", "hift.pt"))
    hift = {prefix + name: shape for name, shape in hift.items()}
    write_meta_state_dict(folder / "flow.pt", flow)
    write_meta_state_dict(folder / "hift.pt", hift)
    return flow.keys() | hift.keys()


def meta_bytes():
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_meta]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


@needs_real_layout
@pytest.mark.parametrize("prefix", ["", "generator."])
def test_the_published_layout_loads_whole_and_takes_what_was_planned(tmp_path, prefix):
    planned = spec_of(REAL).weight_bytes(torch.bfloat16)  # No weights lie there.
    names, before = hollow(tmp_path, prefix), meta_bytes()
    with weights_read() as read:
        model = spec_of(tmp_path).load(MetaPlatform(), torch.bfloat16)
    assert read == names and len(names) == 330 + 328
    held, host_noise = meta_bytes() - before, 4 * 6000 * 480
    del model
    assert held + host_noise == pytest.approx(planned, rel=0.002)
