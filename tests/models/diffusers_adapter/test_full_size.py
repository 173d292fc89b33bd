"""Parameter counts and memory estimates at the published sizes, on the meta device."""

import weakref
from dataclasses import replace
from functools import cache, partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omnirt.errors import ConfigError
from omnirt.models.diffusers_adapter.spec import decode_memory, denoise_memory
from omnirt.models.diffusers_adapter.vae import VaeDecoder
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.diffusion import DiffusionConfig, LoadContext
from omnirt.platforms.cpu.platform import CpuPlatform
from tests.support.diffusion.adapter import load_spec
from tests.support.diffusion.adapter_full_size import write_real

_QWEN, _CLIP, _T5, _UMT5 = 7_070_619_136, 123_060_480, 4_762_310_656, 5_680_910_336
_PUBLISHED = {
    "Qwen-Image": [_QWEN, 20_430_401_088],
    "FLUX.1-dev": [_CLIP, _T5, 11_901_408_320],
    "FLUX.1-schnell": [_CLIP, _T5, 11_891_178_560],
    "Wan2.1-T2V-1.3B": [_UMT5, 1_418_996_800],
    "Wan2.1-T2V-14B": [_UMT5, 14_288_491_584],
    "Wan2.2-T2V-A14B": [_UMT5, 14_288_491_584, 14_288_491_584],
    "Wan2.2-TI2V-5B": [_UMT5, 4_999_787_712],
}
_IN_CI = ("Qwen-Image", "FLUX.1-dev", "Wan2.1-T2V-1.3B")
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return cache(lambda name: load_spec(write_real(name, tmp_path_factory.mktemp("real"))))


def _count(component):
    return sum(weight.numel() for weight in component.meta_module.parameters())


@pytest.mark.parametrize("name", [name if name in _IN_CI else slow(name) for name in _PUBLISHED])
def test_parameter_counts_are_the_published_ones(real, name):
    spec = real(name)
    assert [_count(part) for part in (*spec.components.text_encoders, *spec.dits)] == _PUBLISHED[name]
    vae = _count(spec.components.vae) * (4 if name.startswith("Wan") else 2)
    assert spec.weight_bytes(torch.bfloat16) == pytest.approx(2 * sum(_PUBLISHED[name]) + vae, rel=2e-3)


def test_parallelism_and_offload_reduce_a_ranks_memory(real):
    spec, dtype = real("Wan2.1-T2V-1.3B"), torch.bfloat16
    split = spec.configured(DiffusionConfig(ParallelConfig(tensor=2, ulysses=4, text=8, vae=8)))
    assert split.weight_bytes(dtype) < 0.6 * spec.weight_bytes(dtype)
    assert (
        split.working_bytes(dtype, 1, 0) < 0.25 * spec.working_bytes(dtype, 1, 0) < spec.working_bytes(dtype, 2, 0) / 4
    )
    assert spec.configured(DiffusionConfig(offload=True)).weight_bytes(dtype) < 0.3 * spec.weight_bytes(dtype)


@pytest.mark.parametrize(
    ("diffusion_config", "cause"),
    [
        (DiffusionConfig(ParallelConfig(tensor=8)), "12 attention heads of the transformer"),
        (DiffusionConfig(ParallelConfig(ulysses=3, text=3)), "10240 channels of the text_encoder"),
        (DiffusionConfig(task="ref2va"), "leave out the task type ref2va"),
    ],
)
def test_unsupported_config_is_rejected_without_weights(real, diffusion_config, cause):
    with pytest.raises(ConfigError, match=cause):
        real("Wan2.1-T2V-1.3B").configured(diffusion_config)


class _Peak(TorchDispatchMode):
    """Tracks the peak bytes of the tensors that are allocated under it."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **kwargs or {})
        inputs, outputs = (
            {id(s := x.untyped_storage()): s for x in tree_leaves(xs) if torch.is_tensor(x)} for xs in (args, output)
        )
        for key in outputs.keys() - inputs.keys() - self.alive.keys():
            self.alive[key] = outputs[key].nbytes()
            weakref.finalize(outputs[key], self.alive.pop, key)
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return output


class _Flash(TorchFunctionMode):
    """Replaces SDPA, which on the meta device would allocate the whole score matrix."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            return torch.empty_like(args[0] if args else kwargs["query"])
        return func(*args, **kwargs or {})


class _Meta(CpuPlatform):
    def upload(self, tensor):
        return tensor.to("meta")

    def download(self, *tensors):
        return lambda: [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", ["FLUX.1-dev", *map(slow, ["Qwen-Image", "Wan2.1-T2V-1.3B", "Wan2.1-T2V-14B", "Wan2.2-TI2V-5B"])]
)
@torch.no_grad()
def test_working_bytes_bound_the_largest_request_within_a_factor_of_two(real, name):
    spec, dtype = real(name), torch.bfloat16
    config, arch = spec.config, spec.config.arch
    frames = {"Wan2.2-TI2V-5B": 289}.get(name, 113 if spec.medium == "video" else 1)
    shape = config.latent_shape(arch.max_pixels // 1024, 1024, frames)

    def empty(*sizes):
        return torch.empty(1, *sizes, dtype=dtype, device="meta")

    dit = spec.components.dits(_Meta())[0].meta_module.to("meta", dtype)
    for stack in (child for child in dit.children() if isinstance(child, torch.nn.ModuleList)):
        del stack[2:]
    text = empty(arch.text_encoders[-1].max_tokens, dit.config.get("joint_attention_dim", 4096))
    inputs = arch.position_kwargs(shape[1] // 2, shape[2] // 2, text.shape[1])
    inputs = {key: value.to("meta") if torch.is_tensor(value) else value for key, value in inputs.items()}
    inputs |= {"pooled_projections": empty(768), "guidance": empty()} if arch.name == "Flux" else {}
    latents = empty(shape[1] * shape[2] // 4, 64) if arch.packed else empty(config.latent_channels, *shape)
    with _Flash(), _Peak() as peak:
        dit(hidden_states=latents, encoder_hidden_states=text, timestep=empty(), **inputs)
    estimate = denoise_memory(config, spec.diffusion_config, dit.config, dtype)
    assert peak.bytes < estimate.peak - estimate.held < 2 * peak.bytes

    vae = spec.components.vae.meta_module.to("meta", spec.components.vae_dtype(dtype))
    short = replace(config, arch=replace(arch, max_seconds=arch.max_seconds and 0.5))
    latents = torch.zeros(1, config.latent_channels, *short.latent_shape(arch.max_pixels // 1024, 1024, min(frames, 9)))
    for diffusion_config in (DiffusionConfig(), DiffusionConfig(tiling=True)):
        with _Flash(), _Peak() as peak:
            list(
                islice(
                    VaeDecoder(vae, config.vae_scale, LoadContext(_Meta(), dtype, diffusion_config)).decode(latents), 8
                )
            )
        assert peak.bytes < decode_memory(short, diffusion_config, vae, vae.dtype).peak < 2 * peak.bytes
