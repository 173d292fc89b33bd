"""MiniMax-H3 at its real size, on the meta device."""

import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.minimax_h3 import memory
from omnirt.models.minimax_h3.dit import DenoiseState
from omnirt.models.minimax_h3.inputs import H3Inputs, Reference
from omnirt.models.minimax_h3.prompt import Sight
from omnirt.models.minimax_h3.spec import MiniMaxH3Spec
from omnirt.parallel.group import Group
from omnirt.parallel.mesh import ParallelConfig, make_mesh
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from tests.support.diffusion import h3_full_size
from tests.support.sparse_checkpoints import MetaPlatform, weights_read

HALF = torch.bfloat16
USUAL = ParallelConfig(ulysses=8, text=8, vae=8)
TEXT_LAYERS = "model.language_model.layers"


class Device(MetaPlatform):
    def __init__(self):
        self.attended = set()

    def download(self, *tensors):
        return lambda: tensors

    def dense_attention(self, queries, keys, values, scale):
        self.attended.add((*queries.shape, keys.shape[1]))
        return torch.empty_like(queries)

    def dense_attention_with_lse(self, queries, keys, values, scale):
        return self.dense_attention(queries, keys, values, scale), queries.new_empty(queries.shape[:3]).float()


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made on the device meanwhile have held at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._held = 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = {id(one.untyped_storage()) for one in tree_leaves(args) if isinstance(one, torch.Tensor)}
        for one in tree_leaves(result):
            if isinstance(one, torch.Tensor) and one.is_meta and id(storage := one.untyped_storage()) not in given:
                self._held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, id(storage), None)
        self.bytes = max(self.bytes, sum(self._held.values()))
        return result


@pytest.fixture(scope="module")
def shapes():
    return {name: h3_full_size.shapes(name) for name in h3_full_size.CONFIGS}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = h3_full_size.write_real_h3(tmp_path_factory.mktemp("real-h3"))
    return MiniMaxH3Spec(Checkpoint(str(h3_full_size.write_hollow_weights(folder))))


def _load(spec, diffusion_config):
    """As the first rank, whose collectives move nothing."""

    def group_of(members, **lines):
        return Group(0, len(members), Silent()) if 0 in members else None

    mesh = make_mesh(diffusion_config.parallel_config, range(diffusion_config.parallel_config.ranks), group_of)
    with weights_read() as read:
        return spec.configured(diffusion_config).load_pipeline(
            LoadContext(Device(), HALF, diffusion_config, mesh)
        ), read


class Silent:
    def __getattr__(self, collective):
        return lambda *_: lambda: None


@pytest.fixture(scope="module")
def usual(spec):
    return _load(spec, DiffusionConfig(USUAL, task="ref2va"))


def _count(shapes, part=""):
    return sum(torch.Size(shape).numel() for key, shape in shapes.items() if part in key)


def test_parameters_are_as_many_as_published(shapes):
    billions = {name: round(_count(own) / 1e9, 2) for name, own in shapes.items()}
    assert billions == {
        "transformer": 33.12,
        "transformer_ref": 33.12,
        "text_encoder": 33.36,
        "vae": 2.6,
        "audio_vae": 0.15,
    }
    assert round(_count(shapes["transformer"], "adaln_proj") / 1e9, 1) == 13.0


def test_every_weight_is_loaded_but_those_after_the_fiftieth_layer(usual, shapes):
    unread = {key for own in shapes.values() for key in own} - usual[1]
    later = tuple(f"{TEXT_LAYERS}.{layer}." for layer in range(50, 64))
    cut = {key for key in shapes["text_encoder"] if key.startswith(later)}
    assert unread == cut | {"lm_head.weight", "model.language_model.norm.weight"}


def test_rank_holds_an_eighth_of_each_text_layer(usual):
    layers = usual[0]._text._language.layers
    with torch.inference_mode():
        row = torch.empty(1, 5120, dtype=HALF, device="meta")
        attention, mlp = layers[49].self_attn, layers[49].mlp
        widths = [project(row).shape[1] for project in (attention.q_proj, attention.k_proj, mlp.up_proj)]
    assert len(layers) == 50 and widths == [8 * 128, 128, 3200]


def test_weights_of_each_arrangement(spec, shapes):
    def gigabytes(parallel_config=USUAL, task="ref2va", **more):
        return spec.configured(DiffusionConfig(parallel_config, task=task, **more)).weight_bytes(HALF) / 1e9

    dit, text, vaes = 66.3, 51.5, 5.6 + 0.6  # The VAEs' encoders, and all that is for sound, stay in float32.
    layers = 50 * 2 * _count(shapes["text_encoder"], f"{TEXT_LAYERS}.0.") / 1e9
    whole = dit + text - layers * 7 / 8 + vaes
    assert gigabytes(ParallelConfig()) == pytest.approx(dit + text + vaes, abs=0.1)
    assert gigabytes() == pytest.approx(whole, abs=0.1) and whole > 64 * 2**30 / 1e9
    assert gigabytes(task=None) == pytest.approx(whole + dit, abs=0.1)
    assert gigabytes(precompute=True) == pytest.approx(whole - 26.0 * 48 / 50, abs=0.1)  # Two visit at once.
    assert gigabytes(ParallelConfig(tensor=8, text=8)) == pytest.approx(whole - dit * 7 / 8, abs=0.3)
    assert gigabytes(precompute=True, offload=True) < 12


def test_long_clip_is_shrunk_for_the_text_encoder_as_by_its_processor(spec):
    def seen(frames):
        clip = Reference("video", torch.empty(frames, 768, 1344, 3, dtype=torch.uint8, device="meta"))
        parts = list(spec._parts.presenter.parts(H3Inputs("ref2va", "go", 1344, 768, 362, 1, references=[clip])))
        return parts[:2], {part[1:] for part in parts if isinstance(part, Sight)}, len(parts)

    assert seen(288) == (["<Video 1>: ", "<0.2 seconds>"], {(768, 1344)}, 2 + 2 * 12)
    assert seen(360)[1:] == ({(672, 1184)}, 2 + 2 * 15)


def _forward(painter, rows):
    """A step with rows of these counts, and the memory that it took."""
    (dit,), platform = painter._dits.values(), painter._studio.platform
    total = rows.text + rows.video + rows.audio

    def empty(*shape, dtype=torch.int64):
        return torch.empty(1, dtype=dtype).expand(shape)

    def download(*tensors):
        return lambda: [torch.zeros(1).expand(one.shape) for one in tensors]

    with torch.inference_mode(), Peak() as peak, mock.patch.object(platform, "download", download):
        outputs = DenoiseState(dit, platform, None)(
            hidden_states=empty(1, rows.video, 96, dtype=torch.float32),
            audio_hidden_states=empty(1, rows.audio, 32, dtype=torch.float32),
            encoder_hidden_states=empty(1, rows.text, 5120, dtype=HALF),
            timestep=torch.zeros(4),
            timestep_indices=empty(total),
            token_tags=empty(total),
            position_ids=empty(total, 3),
            return_dict=False,
            **{f"{kind}_indices": empty(getattr(rows, kind)) for kind in ("text", "video", "audio")},
        )
    return [output.shape for output in outputs], peak.bytes


def _assert_bounds(estimate, peak, slack=1.5):
    assert peak <= estimate <= slack * peak, f"{estimate / 1e9:.2f} GB for {peak / 1e9:.2f}"


def test_largest_request_runs_under_usp_8_within_its_working_memory(spec, usual):
    rows = memory.largest(spec._parts)
    rows = rows._replace(text=rows.text - 1)  # so that the ranks' shares differ
    total = rows.text + rows.video + rows.audio
    assert rows.video > 2 * 107 * 1008 + 9 * 7296 and total % 8
    outputs, peak = _forward(usual[0], rows)
    assert outputs == [(1, rows.video, 96), (1, rows.audio, 32)]
    # The text's refiner, with all heads; and the blocks, with 7 of the 56 over the whole sequence.
    assert usual[0]._studio.platform.attended == {(1, rows.text, 56, 128, rows.text), (1, total, 7, 128, total)}
    _assert_bounds(spec.configured(DiffusionConfig(USUAL)).working_bytes(HALF, 1, 0), peak)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["t2va", "ref2va"])
@pytest.mark.parametrize(
    "parallel_config",
    [ParallelConfig(), ParallelConfig(tensor=8), ParallelConfig(tensor=2, ulysses=4), ParallelConfig(ring=2), USUAL],
    ids=repr,
)
def test_estimate_bounds_a_step_of_the_dit(spec, parallel_config, task):
    diffusion_config = DiffusionConfig(parallel_config, task=task)
    parts = spec.configured(diffusion_config)._parts
    (dit,), rows = parts.dits.values(), memory.largest(parts)
    _assert_bounds(
        memory.denoising_bytes(dit.config, rows, parallel_config, 2),
        _forward(_load(spec, diffusion_config)[0], rows)[1],
    )


@pytest.mark.slow
def test_estimates_bound_the_encoders_and_decoders(spec):
    painter, parts = _load(spec, DiffusionConfig(task="ref2va"))[0], spec._parts
    rows, frames = memory.largest(parts), torch.empty(22, 768, 1344, 3, dtype=torch.uint8)

    def peak(work):
        fused = mock.patch.object(F, "scaled_dot_product_attention", lambda query, *_, **__: torch.empty_like(query))
        with torch.inference_mode(), fused, Peak() as watch:
            work()
        return watch.bytes

    tokens, text = torch.zeros(rows.text, dtype=torch.int64), painter._text
    reading = peak(lambda: text._run(tokens, tokens.expand(3, -1), tokens.bool(), []))
    _assert_bounds(memory.reading_bytes(parts.language.config, rows._replace(pictured=0), 1, 2), reading)
    seeing = peak(lambda: text._see(torch.empty(1, 2048, 5120, 3, dtype=torch.uint8)))
    _assert_bounds(memory.reading_bytes(parts.language.config, rows._replace(text=0, pictured=0), 1, 2), seeing, 2)
    encoding = peak(lambda: next(painter._video.encode(frames)))
    decoding = peak(lambda: next(painter._video.decode(torch.zeros(1, 24, 7, 48, 84))))
    _assert_bounds(memory.video_vae_bytes(parts, 1, 2), max(encoding, decoding))
    hearing = peak(lambda: painter._vaes["audio_vae"].encode(torch.empty(2, 1, 482_667, device="meta")))
    sounding = peak(lambda: painter._audio.decode(torch.zeros(2, 32, 603)))
    _assert_bounds(memory.audio_vae_bytes(parts.audio_vae.config), max(hearing, sounding))
