"""The fields of an image or video request beyond its schema: those nested in `extra_params`, and unknown ones.

An unknown field might change the result, so it is refused unless it is listed here.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from omnirt.errors import InvalidRequestError

# Other servers' bookkeeping and tuning, and the settings of unsupported features.
_IGNORED = {
    *("user", "metadata", "request_id", "safety_identifier", "moderation", "return_stage_metrics", "preencode_mp4"),
    *("vae_use_slicing", "vae_use_tiling", "generator_device", "partial_images"),
    *("frame_interpolation_exp", "frame_interpolation_scale", "frame_interpolation_model_path", "upscaling_scale"),
    *("quality", "style"),  # OpenAI's clients send these for an image by default.
}
# Values that ask for what the server does anyway.
_NEUTRAL_VALUES = {
    "background": ("auto", "opaque"),
    "output_mode": ("decoded_files",),
    "output_format": ("mp4",),
    "num_outputs_per_prompt": (1,),
}
# Accepted only when off. An unlisted field is rejected even when false, since its feature may be on here.
_UNSUPPORTED_FEATURES = {
    "lora": "this server loads no LoRA; merge it into the checkpoint",
    **dict.fromkeys(("source_video", "source_audio", "video_noise_mask", "audio_noise_mask"), "it edits no video"),
    "long_video": "it generates one clip for each request",
    "audio_mode": "it always generates the audio",
    "stream": "the result is sent whole",
    "enable_frame_interpolation": "the model's own frames are sent",
    "enable_upscaling": "the model's own size is sent",
    "watermark": "it adds none",
    **dict.fromkeys(("prompt_optimizer", "prompt_extend", "enhance_prompt"), "the prompt is used as it is written"),
}
_SYNONYMS = {
    "steps": "num_inference_steps",
    **dict.fromkeys(("cfg", "cfg_scale", "guidance"), "guidance_scale"),
    "ratio": "aspect_ratio",
    **dict.fromkeys(("resolution", "image_size"), "size"),
    "duration_seconds": "seconds",
    "generate_audio": "generate_sound",
    **dict.fromkeys(("num_images", "num_outputs_per_prompt"), "n"),
    **dict.fromkeys(("image", "image_url", "first_frame_image"), "input_reference"),
}


def flatten_fields(
    fields: Iterable[tuple[str, Any]],
    groups: Collection[str] = ("extra_params",),
    decode: Callable[[str, Any], tuple[str, Any]] = lambda name, value: (name, value),
) -> Iterator[tuple[str, Any]]:
    """Yield the fields that are not null, with the members of each object in `groups` in place of that object."""
    for field in fields:
        name, value = decode(*field)
        if name in groups and isinstance(value, dict):
            yield from flatten_fields(value.items(), groups, decode)
        elif value is not None:
            yield name, value


def set_once(fields: dict[str, Any], name: str, value: Any, param: str | None = None) -> None:
    if fields.setdefault(name, value) != value:
        raise InvalidRequestError("it is given twice, with different values", (param or name)[:64])


def check_switch(name: str, value: Any) -> None:
    if name in _UNSUPPORTED_FEATURES and value not in (None, "", False, "false", {}, []):
        raise InvalidRequestError(f"it is not supported: {_UNSUPPORTED_FEATURES[name]}", name, "unsupported")


def check_unknown(extra: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """Reject the unknown fields that might matter, and return the names of the ignored ones."""
    fields = {name: value for name, value in extra.items() if value is not None}
    for name, value in fields.items():
        check_switch(name, value)
        if name in _IGNORED or name in _UNSUPPORTED_FEATURES or value in ("", [], {}, *_NEUTRAL_VALUES.get(name, ())):
            continue
        similar = [_SYNONYMS[name]] if _SYNONYMS.get(name) in known else get_close_matches(name[:64], known, 1, 0.8)
        if similar:
            cause = f"there is no such field; did you mean `{similar[0]}`?"
        elif name in _NEUTRAL_VALUES:
            cause = f"it is not supported, except as {' or '.join(map(str, _NEUTRAL_VALUES[name]))}"
        else:
            cause = "this server has no such field, and the result may depend on it; leave it out"
        raise InvalidRequestError(cause, name[:64], "unsupported")
    return list(fields)
