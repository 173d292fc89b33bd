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
from omnirt.models.minimax_h3.inputs import H3Inputs, H3Reference
from omnirt.models.minimax_h3.pipeline import DenoiseState
from omnirt.models.minimax_h3.processor import VisionSegment
from omnirt.models.minimax_h3.spec import MiniMaxH3Spec
from omnirt.parallel.group import Group
from omnirt.parallel.mesh import ParallelConfig, make_mesh
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from tests.support.diffusion import h3_full_size
from tests.support.sparse_checkpoints import MetaPlatform, weights_read

HALF = torch.bfloat16
USP8 = ParallelConfig(ulysses=8, text=8, vae=8)
TEXT_LAYERS = "model.language_model.layers"


class Device(MetaPlatform):
    def __init__(self):
        self.attention_shapes = set()

    def download(self, *tensors):
        return lambda: tensors

    def dense_attention(self, queries, keys, values, scale):
        self.attention_shapes.add((*queries.shape, keys.shape[1]))
        return torch.empty_like(queries)

    def dense_attention_with_lse(self, queries, keys, values, scale):
        return self.dense_attention(queries, keys, values, scale), queries.new_empty(queries.shape[:3]).float()


class Peak(TorchDispatchMode):
    """Tracks the peak bytes of the device tensors that are allocated under it."""

    def __init__(self):
        super().__init__()
        self.bytes, self._held = 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        inputs = {id(one.untyped_storage()) for one in tree_leaves(args) if isinstance(one, torch.Tensor)}
        for one in tree_leaves(result):
            if isinstance(one, torch.Tensor) and one.is_meta and id(storage := one.untyped_storage()) not in inputs:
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
    """Load rank 0, with collectives that do nothing."""

    def new_group(members, **options):
        return Group(0, len(members), NoOpCollectives()) if 0 in members else None

    mesh = make_mesh(diffusion_config.parallel_config, range(diffusion_config.parallel_config.ranks), new_group)
    with weights_read() as read:
        return spec.configured(diffusion_config).load_pipeline(
            LoadContext(Device(), HALF, diffusion_config, mesh)
        ), read


class NoOpCollectives:
    def __getattr__(self, collective):
        return lambda *_: lambda: None


@pytest.fixture(scope="module")
def usp8(spec):
    return _load(spec, DiffusionConfig(USP8, task="ref2va"))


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


def test_every_weight_is_loaded_but_those_after_the_fiftieth_layer(usp8, shapes):
    unread = {key for own in shapes.values() for key in own} - usp8[1]
    later = tuple(f"{TEXT_LAYERS}.{layer}." for layer in range(50, 64))
    cut = {key for key in shapes["text_encoder"] if key.startswith(later)}
    assert unread == cut | {"lm_head.weight", "model.language_model.norm.weight"}


def test_rank_holds_an_eighth_of_each_text_layer(usp8):
    layers = usp8[0]._text_encoder._language.layers
    with torch.inference_mode():
        token = torch.empty(1, 5120, dtype=HALF, device="meta")
        attention, mlp = layers[49].self_attn, layers[49].mlp
        widths = [project(token).shape[1] for project in (attention.q_proj, attention.k_proj, mlp.up_proj)]
    assert len(layers) == 50 and widths == [8 * 128, 128, 3200]


def test_weight_bytes_follow_the_diffusion_config(spec, shapes):
    def gigabytes(parallel_config=USP8, task="ref2va", **more):
        return spec.configured(DiffusionConfig(parallel_config, task=task, **more)).weight_bytes(HALF) / 1e9

    dit, text, vaes = 66.3, 51.5, 5.6 + 0.6  # The VAEs' encoders, and the whole audio VAE, stay in float32.
    layers = 50 * 2 * _count(shapes["text_encoder"], f"{TEXT_LAYERS}.0.") / 1e9
    whole = dit + text - layers * 7 / 8 + vaes
    assert gigabytes(ParallelConfig()) == pytest.approx(dit + text + vaes, abs=0.1)
    assert gigabytes() == pytest.approx(whole, abs=0.1) and whole > 64 * 2**30 / 1e9
    assert gigabytes(task=None) == pytest.approx(whole + dit, abs=0.1)
    assert gigabytes(precompute=True) == pytest.approx(
        whole - 26.0 * 48 / 50, abs=0.1
    )  # Two are on the device at once.
    assert gigabytes(ParallelConfig(tensor=8, text=8)) == pytest.approx(whole - dit * 7 / 8, abs=0.3)
    assert gigabytes(precompute=True, offload=True) < 12


def test_long_clip_is_shrunk_for_the_text_encoder_as_by_its_processor(spec):
    def process(frames):
        clip = H3Reference("video", torch.empty(frames, 768, 1344, 3, dtype=torch.uint8, device="meta"))
        segments = list(
            spec._components.processor.segments(H3Inputs("ref2va", "go", 1344, 768, 362, 1, references=[clip]))
        )
        return segments[:2], {segment[1:] for segment in segments if isinstance(segment, VisionSegment)}, len(segments)

    assert process(288) == (["<Video 1>: ", "<0.2 seconds>"], {(768, 1344)}, 2 + 2 * 12)
    assert process(360)[1:] == ({(672, 1184)}, 2 + 2 * 15)


def _forward(pipeline, tokens):
    """Run one step with these token counts, and return its output shapes and peak memory."""
    (dit,), platform = pipeline._dits.values(), pipeline._context.platform
    total = tokens.text + tokens.video + tokens.audio

    def empty(*shape, dtype=torch.int64):
        return torch.empty(1, dtype=dtype).expand(shape)

    def download(*tensors):
        return lambda: [torch.zeros(1).expand(one.shape) for one in tensors]

    with torch.inference_mode(), Peak() as peak, mock.patch.object(platform, "download", download):
        outputs = DenoiseState(dit, platform, None)(
            hidden_states=empty(1, tokens.video, 96, dtype=torch.float32),
            audio_hidden_states=empty(1, tokens.audio, 32, dtype=torch.float32),
            encoder_hidden_states=empty(1, tokens.text, 5120, dtype=HALF),
            timestep=torch.zeros(4),
            timestep_indices=empty(total),
            token_tags=empty(total),
            position_ids=empty(total, 3),
            return_dict=False,
            **{f"{kind}_indices": empty(getattr(tokens, kind)) for kind in ("text", "video", "audio")},
        )
    return [output.shape for output in outputs], peak.bytes


def _assert_bounds(estimate, peak, slack=1.5):
    assert peak <= estimate <= slack * peak, f"{estimate / 1e9:.2f} GB for {peak / 1e9:.2f}"


def test_largest_request_runs_under_usp_8_within_its_working_memory(spec, usp8):
    tokens = memory.max_token_counts(spec._components)
    tokens = tokens._replace(text=tokens.text - 1)  # so that the ranks' shards differ
    total = tokens.text + tokens.video + tokens.audio
    assert tokens.video > 2 * 107 * 1008 + 9 * 7296 and total % 8
    outputs, peak = _forward(usp8[0], tokens)
    assert outputs == [(1, tokens.video, 96), (1, tokens.audio, 32)]
    # The text's refiner, with all heads; and the blocks, with 7 of the 56 over the whole sequence.
    assert usp8[0]._context.platform.attention_shapes == {
        (1, tokens.text, 56, 128, tokens.text),
        (1, total, 7, 128, total),
    }
    _assert_bounds(spec.configured(DiffusionConfig(USP8)).working_bytes(HALF, 1, 0), peak)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["t2va", "ref2va"])
@pytest.mark.parametrize(
    "parallel_config",
    [ParallelConfig(), ParallelConfig(tensor=8), ParallelConfig(tensor=2, ulysses=4), ParallelConfig(ring=2), USP8],
    ids=repr,
)
def test_estimate_bounds_a_step_of_the_dit(spec, parallel_config, task):
    diffusion_config = DiffusionConfig(parallel_config, task=task)
    components = spec.configured(diffusion_config)._components
    (dit,), tokens = components.dits.values(), memory.max_token_counts(components)
    _assert_bounds(
        memory.dit_bytes(dit.config, tokens, parallel_config, 2),
        _forward(_load(spec, diffusion_config)[0], tokens)[1],
    )


@pytest.mark.slow
def test_estimates_bound_the_encoders_and_decoders(spec):
    pipeline, components = _load(spec, DiffusionConfig(task="ref2va"))[0], spec._components
    tokens, frames = memory.max_token_counts(components), torch.empty(22, 768, 1344, 3, dtype=torch.uint8)

    def peak(work):
        fused = mock.patch.object(F, "scaled_dot_product_attention", lambda query, *_, **__: torch.empty_like(query))
        with torch.inference_mode(), fused, Peak() as watch:
            work()
        return watch.bytes

    ids, text = torch.zeros(tokens.text, dtype=torch.int64), pipeline._text_encoder
    language = peak(lambda: text._run_language_model(ids, ids.expand(3, -1), ids.bool(), []))
    _assert_bounds(memory.text_encoder_bytes(components.language.config, tokens._replace(vision=0), 1, 2), language)
    vision = peak(lambda: text._vision(torch.empty(1, 2048, 5120, 3, dtype=torch.uint8)))
    _assert_bounds(
        memory.text_encoder_bytes(components.language.config, tokens._replace(text=0, vision=0), 1, 2), vision, 2
    )
    encoding = peak(lambda: next(pipeline._video_vae.encode(frames)))
    decoding = peak(lambda: next(pipeline._video_vae.decode(torch.zeros(1, 24, 7, 48, 84))))
    _assert_bounds(memory.video_vae_bytes(components, 1, 2), max(encoding, decoding))
    audio_encode = peak(lambda: pipeline._vaes["audio_vae"].encode(torch.empty(2, 1, 482_667, device="meta")))
    audio_decode = peak(lambda: pipeline._audio_vae.decode(torch.zeros(2, 32, 603)))
    _assert_bounds(memory.audio_vae_bytes(components.audio_vae.config), max(audio_encode, audio_decode))
