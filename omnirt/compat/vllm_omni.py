"""The keys of vLLM-Omni's deploy files that omnirt has no setting for, and what going without each would mean."""

from typing import Any

PLATFORMS = ("cuda", "npu", "xpu", "rocm", "musa")

# They choose kernels, transports and diagnostics. Without them the answers and the limits are the same.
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
_SPLIT = "split the model with tensor_parallel_size"
_OFFLOAD = "use enable_layerwise_offload"
_OTHER_FILES = "name the model that has these files"
# They would change the result or the capacity, and so are refused, with the way out where there is one.
UNSUPPORTED = {
    **dict.fromkeys(("num_inference_steps", "guidance_scale", "true_cfg_scale", "flow_shift"), _IN_REQUEST),
    **dict.fromkeys(("height", "width", "num_frames", "extra_args", "n", "logit_bias", "logprobs"), _IN_REQUEST),
    **dict.fromkeys(("pipeline_parallel_size", "use_hsdp", "hsdp_shard_size"), _SPLIT),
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
        "",
    ),
}
# The value of such a key that asks for what omnirt does anyway.
_AS_OMNIRT: dict[str, Any] = {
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
QUANTIZATIONS = ("fp8", "awq", "gptq", "bitsandbytes", "gguf", "compressed-tensors", "modelopt", "mxfp4", "ascend")
_VIDEO_LIMITS = {"fps": "video_fps", "num_frames": "max_video_frames"}


def asks_for_nothing(key: str, value: object) -> bool:
    return value in ({}, []) or (key in _AS_OMNIRT and value == _AS_OMNIRT[key])


def video_limits(media_io_kwargs: object) -> dict[str, Any] | None:
    """The same in keys of `limits`. None if it asks for more than those can say."""
    if not (isinstance(media_io_kwargs, dict) and media_io_kwargs.keys() == {"video"}):
        return None
    if not (isinstance(video := media_io_kwargs["video"], dict) and video.keys() <= _VIDEO_LIMITS.keys()):
        return None
    if not all(
        type(value) in (int, float if key == "fps" else int) and 0 < value < 1e9 for key, value in video.items()
    ):
        return None
    return {_VIDEO_LIMITS[key]: value for key, value in video.items()}
