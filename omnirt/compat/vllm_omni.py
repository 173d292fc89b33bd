"""Everything that omnirt knows about the keys and spellings of vLLM-Omni's deploy files.

`config/schema.py` declares only what omnirt acts on. Any other key of vLLM-Omni is in one of three tables here:
`DEPLOYMENT_KEYS` and its siblings (accepted in one section), `TUNING` (ignored anywhere) or `UNSUPPORTED` (refused).
"""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

Settings = dict[str, Any]

PLATFORMS = ("cuda", "npu", "xpu", "rocm", "musa")
QUANTIZATIONS = ("fp8", "awq", "gptq", "bitsandbytes", "gguf", "compressed-tensors", "modelopt", "mxfp4", "ascend")
StepCacheAlias = Literal["cache_dit", "tea_cache"]  # values of `cache_backend` that mean first_block
STAGE_GROUPS = ("engine_args", "parallel_config")  # A stage's setting may stand inside these, or flat.
ENGINE_EXTRAS = "engine_extras"  # a mapping of further arguments for a stage's engine
DEEP_MERGED_TOP_KEYS = ("connectors",)
OBSOLETE_KEYS = {
    "stage_args": "this schema is obsolete; list the stages under `stages`, "
    "each with its stage_id, devices and engine settings"
}


class AcceptedKey(NamedTuple):
    """A key for which omnirt always behaves as if it had the default value."""

    default: object
    reason: str  # shown for any other value
    equivalents: tuple[str, ...] = ()  # values that mean the same as the default
    harmless: bool = True  # If not, any other value is refused.
    choices: tuple[str, ...] = ()  # If omnirt reads the value, any but these is refused as a mistake.


Section = Mapping[str, AcceptedKey]

_CONNECTORS = AcceptedKey({}, "an edge's transport follows from where its stages are")
_CONNECTOR_DEFAULTS = {
    "name": "SharedMemoryConnector",
    "extra": {"codec_chunk_frames": 25, "codec_left_context_frames": 25, "initial_codec_chunk_frames": None},
}
PIPELINE_WIDE_KEYS: Section = {
    "trust_remote_code": AcceptedKey(False, "a checkpoint's Python is never run"),
    "distributed_executor_backend": AcceptedKey(
        None, "a stage's ranks are processes on one host; `executor: ray` spreads the stages", ("mp", "uni"), False
    ),
}
DEPLOYMENT_KEYS: Section = {
    **PIPELINE_WIDE_KEYS,
    "pipeline": AcceptedKey(None, "the pipeline is inferred from the model", ("cascade",)),
    "session_mode": AcceptedKey(
        "turn",
        "the URL decides, by ?duplex=1; `duplex` only makes max_sessions default to 1",
        choices=("turn", "duplex"),
    ),
    "active_stream_window": AcceptedKey(0, "every stream is scheduled"),
    "connectors": _CONNECTORS,
}
STAGE_KEYS: Section = {
    **PIPELINE_WIDE_KEYS,
    "cfg_parallel_size": AcceptedKey(
        1, "guidance branches run in turn; ulysses_degree (--usp) spreads each over ranks", harmless=False
    ),
    "input_connectors": _CONNECTORS,
    "output_connectors": _CONNECTORS,
}
SESSION_KEYS: Section = {
    "completed_append_cache_size": AcceptedKey(256, "appends are not deduplicated"),
    "warmup_frames": AcceptedKey(0, "every stage is warm before the server is ready"),
}

# These choose kernels, transports and diagnostics. Results and limits are the same without them.
TUNING = (
    *("additional_config", "async_scheduling", "attention_backend", "attention_config", "block_size"),
    *("compilation_config", "config_format", "detokenize", "diffusion_compile_dynamic"),
    *("diffusion_compile_granularity", "disable_custom_all_reduce", "disable_hybrid_kv_cache_manager"),
    *("disable_log_stats", "dlo_use_allgather", "edges", "enable_broadcast_weight_load", "enable_cache_dit_summary"),
    *("enable_chunked_prefill", "enable_diffusion_pipeline_profiler", "enable_expert_parallel"),
    *("enable_flashinfer_autotune", "enable_multithread_weight_load", "fa_deterministic", "kv_transfer_config"),
    *("max_cudagraph_capture_size", "mm_processor_cache_gb", "model_runner", "moe_backend"),
    *("num_weight_load_threads", "omni_kv_config", "profiler_config", "request_batch_max_wait_ms", "scheduler_cls"),
    *("skip_mm_profiling", "skip_tokenizer_init", "step_execution", "ulysses_a2a_permute", "ulysses_mode"),
    *("vae_fast_path", "vae_use_slicing", "video_output_transport", "worker_cls"),
)

_IN_REQUEST = "give it in each request"
_REPLICAS = "use num_replicas"
_TENSOR_PARALLEL = "use tensor_parallel_size"
_OFFLOAD = "use enable_layerwise_offload"
_OTHER_FILES = "name the model that has these files"
# These would change a result or the capacity, so they are refused. Each has a hint.
UNSUPPORTED = {
    **dict.fromkeys(("num_inference_steps", "guidance_scale", "true_cfg_scale", "flow_shift"), _IN_REQUEST),
    **dict.fromkeys(("height", "width", "num_frames", "extra_args", "n", "logit_bias", "logprobs"), _IN_REQUEST),
    **dict.fromkeys(("pipeline_parallel_size", "use_hsdp", "hsdp_shard_size"), _TENSOR_PARALLEL),
    **dict.fromkeys(("data_parallel_size", "hsdp_replicate_size"), _REPLICAS),
    **dict.fromkeys(("enable_cpu_offload", "enable_distributed_layerwise_offload"), _OFFLOAD),
    **dict.fromkeys(("sequence_parallel_size", "allgather_degree"), "use ulysses_degree or ring_degree"),
    **dict.fromkeys(("tokenizer", "tokenizer_mode", "load_format", "diffusion_load_format"), _OTHER_FILES),
    **dict.fromkeys(("kv_cache_dtype", "mm_processor_kwargs"), "a chat stage with engine: vllm takes it"),
    "diffusion_offload_config": _OFFLOAD,
    "hf_overrides": "change config.json in a copy of the model, or give a chat stage engine: vllm",
    "model": "name models under cascade, or on the command line",
    "revision": "write the model as ID@REVISION, or use --revision",
    "seed": "use default_sampling_params.seed",
    "media_io_kwargs": "omnirt takes only video.fps and video.num_frames, which must agree with limits",
    "custom_voice_dir": "use --data-dir",
    "tts_max_instructions_length": "use limits.max_instruction_characters",
    **dict.fromkeys(
        (
            *("auxiliary_text_encoder", "boundary_ratio", "cache_config", "default_pooling_params"),
            *("diffusers_call_kwargs", "diffusers_load_kwargs", "diffusion_attention_backend"),
            *("diffusion_attention_config", "diffusion_kv_cache_dtype", "diffusion_kv_max_rows_per_request"),
            *("diffusion_kv_mode", "diffusion_quantization_config", "enable_sleep_mode", "engine_backend"),
            *("final_output", "final_output_type", "forced_aligner", "include_stop_str_in_output"),
            *("interleave_mm_strings", "is_comprehension", "kv_cache_dtype_skip_layers", "logits_processors"),
            *("lora_backend", "lora_path", "lora_scale", "mamba_ssm_cache_dtype", "max_generated_image_size"),
            *("model_class_name", "model_config", "model_loaded", "output_type", "silence_ban_frames"),
            *("skip_special_tokens", "streaming_output", "subtalker_sampling_params", "vae_parallel_mode"),
        ),
        "remove it to serve without it",
    ),
}
# An unsupported key is accepted with this value, which asks for what omnirt does anyway.
_NEUTRAL_VALUES: dict[str, Any] = {
    **dict.fromkeys(("data_parallel_size", "pipeline_parallel_size", "sequence_parallel_size"), 1),
    **dict.fromkeys(("allgather_degree", "hsdp_replicate_size", "n"), 1),
    **dict.fromkeys(("use_hsdp", "enable_cpu_offload", "enable_distributed_layerwise_offload"), False),
    **dict.fromkeys(("enable_sleep_mode", "include_stop_str_in_output"), False),
    **dict.fromkeys(("interleave_mm_strings", "skip_special_tokens"), True),
    **dict.fromkeys(("kv_cache_dtype", "load_format", "tokenizer_mode"), "auto"),
    "hsdp_shard_size": -1,
    "silence_ban_frames": 0,
    "hf_overrides": {"quantization_config": None},
}
_VIDEO_LIMITS = {"fps": "video_fps", "num_frames": "max_video_frames"}


def normalize(settings: Settings, section: Section) -> Settings:
    """Give every accepted key of a section a value, so that plans list it. No value is an error here."""
    normalized = dict.fromkeys(section) | settings
    for name, key in section.items():
        value = _fill_defaults(settings.get(name, key.default), {})
        if isinstance(key.default, int) and isinstance(value, str):  # YAML 1.2 reads `no` and "0" as text.
            with suppress(ValidationError):
                value = TypeAdapter(type(key.default)).validate_python(value)
        if name == "connectors" and isinstance(value, dict):
            value = {label: _fill_defaults(connector, _CONNECTOR_DEFAULTS) for label, connector in value.items()}
        normalized[name] = value
    return normalized


def _fill_defaults(value: object, defaults: object) -> object:
    if not (isinstance(value, dict) and isinstance(defaults, dict)):
        return value
    filled = {key: _fill_defaults(item, defaults.get(key)) for key, item in value.items() if item is not None}
    return deepcopy(defaults) | filled


def translate(deployment: Settings) -> None:
    """Apply vLLM-Omni's keys to a merged deployment, in place. Its stages must be flat."""
    stages, stage_defaults = deployment["stages"], deployment["stage_defaults"]
    for key in PIPELINE_WIDE_KEYS:
        for stage in stages:
            if stage.get(key) is None and stage_defaults.get(key) is None:
                stage[key] = deployment.get(key)
    # vLLM-Omni sets the sampling of video frames on a stage. In omnirt it is one of the `limits`.
    for section in (*stages, stage_defaults, deployment):
        video, limits = _video_limits(section.get("media_io_kwargs")), deployment.get("limits")
        if video and isinstance(limits, dict | None):
            deployment["limits"] = _fill_defaults(limits or {}, video)


def _video_limits(media_io_kwargs: object) -> Settings | None:
    """Express `media_io_kwargs` as keys of `limits`, or return None if it says more than they can."""
    if not (isinstance(media_io_kwargs, dict) and media_io_kwargs.keys() == {"video"}):
        return None
    video = media_io_kwargs["video"]
    if not (isinstance(video, dict) and video.keys() <= _VIDEO_LIMITS.keys()):
        return None
    for key, value in video.items():
        if type(value) not in ((int, float) if key == "fps" else (int,)) or not 0 < value < 1e9:
            return None
    return {_VIDEO_LIMITS[key]: value for key, value in video.items()}


def is_satisfied(key: str, value: object, limits: Mapping[str, object]) -> bool:
    """Whether a key outside the schema asks only for what omnirt does anyway."""
    if value is None or (key in UNSUPPORTED and value in ({}, [], _NEUTRAL_VALUES.get(key))):
        return True
    video = _video_limits(value) if key == "media_io_kwargs" else None
    return bool(video and video.items() <= limits.items())


def merges_deeply(stage_key: str) -> bool:
    """Whether an overlay changes only the entries that it names in this mapping of a stage."""
    deep = ("default_pooling_params", "engine_args", ENGINE_EXTRAS)
    return stage_key in deep or stage_key.endswith("_sampling_params")


def default_max_sessions(deployment: Mapping[str, object]) -> int | None:
    """A duplex file that sets no limit means one session."""
    return 1 if deployment["session_mode"] == "duplex" else None


def needs_own_model(deployment: Settings) -> bool:
    """Whether a resolved file is one of vLLM-Omni's, which are written for a model that they do not name."""
    if deployment["pipeline"]:
        return bool(deployment["pipeline"] != "cascade")
    sections = (deployment, *deployment["stages"])
    return bool(deployment["connectors"]) or any(section["trust_remote_code"] for section in sections)
