"""From a diffusion stage's settings to how it lies on its devices."""

from collections.abc import Iterator

from msgspec.structs import replace

from omnirt.config.schema import DIFFUSION_ONLY, StageSettings
from omnirt.errors import ConfigError
from omnirt.parallel.mesh import ParallelConfig
from omnirt.pipelines.base import StageSpec
from omnirt.pipelines.diffusion import DiffusionConfig, DiffusionSpec


def make_diffusion_config(settings: StageSettings) -> DiffusionConfig:
    """With nothing turned on that the settings leave open."""
    text, vae = settings.text_encoder_tp_size, settings.vae_patch_parallel_size
    parallel_config = ParallelConfig(
        settings.tensor_parallel_size, settings.ulysses_degree, settings.ring_degree, text, vae
    )
    for name, degree in (("text_encoder_tp_size", text), ("vae_patch_parallel_size", vae)):
        if parallel_config.ranks % degree:
            raise ConfigError(
                f"{name} {degree} does not divide its ranks, of which tensor_parallel_size x ulysses_degree x "
                f"ring_degree make {parallel_config.ranks}; change it, or raise --usp"
            )
    return DiffusionConfig(
        parallel_config,
        offload=bool(settings.enable_layerwise_offload),
        precompute=bool(settings.adaln_precompute),
        step_cache=settings.cache_backend != "none",
        tiling=settings.vae_use_tiling,
        task=settings.task_type,
    )


def next_memory_fallback(spec: StageSpec, settings: StageSettings) -> tuple[DiffusionSpec, str] | None:
    """The next way to need less of the device, if the settings leave one open, and the setting that it turns on."""
    if not isinstance(spec, DiffusionSpec):
        return None
    now = spec.diffusion_config
    if spec.precomputes and settings.adaln_precompute is None and not now.precompute:
        return spec.configured(replace(now, precompute=True)), "adaln_precompute"
    if settings.enable_layerwise_offload is None and not now.offload:
        return spec.configured(replace(now, offload=True)), "enable_layerwise_offload"
    return None


def oom_hint(spec: DiffusionSpec, settings: StageSettings) -> str:
    """For a stage that does not fit, even with all that `next_memory_fallback` may turn on."""
    ways, now = spec.memory_flags(), spec.diffusion_config
    ways += ["--enable-layerwise-offload"] * (not now.offload)
    ways += ["--adaln-precompute"] * (spec.precomputes and not now.precompute)
    ways += ["a lower max_num_seqs"] * (settings.max_num_seqs > 1)
    ranks = "more devices (--usp, --tensor-parallel-size, --text-encoder-tp-size)"
    return f"stage {settings.stage_id} needs less with {' or '.join([*ways, ranks])}"


def ignored_settings(spec: StageSpec, settings: StageSettings) -> Iterator[tuple[str, str]]:
    if not isinstance(spec, DiffusionSpec):
        changed = (key for key in DIFFUSION_ONLY if getattr(settings, key) != StageSettings.model_fields[key].default)
        yield from ((key, "only a diffusion stage has it") for key in changed)
        return
    if settings.adaln_precompute and not spec.precomputes:
        yield "adaln_precompute", "only MiniMax-H3 has it"
