"""The sizes of HiFT and of the mel, and a reader for HyperPyYAML configs that constructs no Python object."""

import math
import re
from typing import Annotated, Any, ClassVar

import msgspec
import yaml
from msgspec import Meta, Struct

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint, NonNegativeFloat, NonNegativeInt, PositiveInt, StructT

_REFERENCE = re.compile(r"<(\w+)>")
_PRODUCT = re.compile(r"\d+( *\* *\d+)+")

PositiveInts = Annotated[tuple[PositiveInt, ...], Meta(min_length=1)]


class StftConfig(Struct, frozen=True):
    n_fft: Annotated[int, Meta(gt=0, multiple_of=2)]
    hop_len: PositiveInt


class F0Config(Struct, frozen=True):
    cond_channels: PositiveInt


class HiFTConfig(Struct, frozen=True):
    """HiFT as in CosyVoice2, whose convolutions look both ways. CosyVoice3 subclasses it for the causal kind."""

    causal: ClassVar[bool] = False
    f0_kernels: ClassVar[tuple[int, ...]] = (3,) * 5

    in_channels: PositiveInt
    base_channels: PositiveInt
    nb_harmonics: NonNegativeInt
    sampling_rate: PositiveInt
    nsf_alpha: NonNegativeFloat
    nsf_sigma: NonNegativeFloat
    nsf_voiced_threshold: NonNegativeFloat
    upsample_rates: PositiveInts
    upsample_kernel_sizes: PositiveInts
    istft_params: StftConfig
    resblock_kernel_sizes: PositiveInts
    resblock_dilation_sizes: tuple[PositiveInts, ...]
    source_resblock_kernel_sizes: PositiveInts
    source_resblock_dilation_sizes: tuple[PositiveInts, ...]
    lrelu_slope: NonNegativeFloat
    audio_limit: NonNegativeFloat
    f0_predictor: F0Config

    def __post_init__(self) -> None:
        for name, other in (
            ("upsample_kernel_sizes", "upsample_rates"),
            ("source_resblock_kernel_sizes", "upsample_rates"),
            ("source_resblock_dilation_sizes", "upsample_rates"),
            ("resblock_dilation_sizes", "resblock_kernel_sizes"),
        ):
            if len(getattr(self, name)) != len(getattr(self, other)):
                raise ValueError(f"{name} must be as long as {other}")

    @property
    def conv_pre_kernel(self) -> int:
        return 7

    @property
    def frame_samples(self) -> int:
        return math.prod(self.upsample_rates) * self.istft_params.hop_len


class MelConfig(Struct, frozen=True):
    """The mel spectrogram of a reference recording."""

    n_fft: PositiveInt
    num_mels: PositiveInt
    sampling_rate: PositiveInt
    hop_size: PositiveInt
    win_size: PositiveInt
    fmin: NonNegativeFloat
    fmax: NonNegativeFloat | None  # None is half the sampling rate


def read_yaml(checkpoint: Checkpoint, file: str, kind: type[StructT]) -> StructT:
    """Read the entries that `kind` names. Tags such as `!new:` are ignored, and `!ref` is resolved."""
    where = f"{file} of {checkpoint.source}"
    try:
        document = yaml.load(checkpoint.file(file).read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ConfigError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        raise ConfigError(f"{where} must hold a mapping")
    try:
        used = {name: document[name] for name in kind.__struct_fields__ if name in document}
        return msgspec.convert(_resolve(used, document, ()), kind, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{where}: {error}") from error


def _resolve(value: Any, document: dict[str, Any], resolving: tuple[str, ...]) -> Any:
    """Replace each `<name>` with that entry of the document, and multiply products out."""

    def look_up(reference: re.Match[str]) -> Any:
        name = reference[1]
        if name not in document:
            raise ValueError(f"<{name}> is not defined")
        if name in resolving:
            raise ValueError(f"<{name}> refers to itself")
        return _resolve(document[name], document, (*resolving, name))

    if isinstance(value, dict):
        return {key: _resolve(part, document, resolving) for key, part in value.items()}
    if isinstance(value, list):
        return [_resolve(part, document, resolving) for part in value]
    if whole := _REFERENCE.fullmatch(value):
        return look_up(whole)
    text = _REFERENCE.sub(lambda reference: str(look_up(reference)), value)
    return math.prod(map(int, text.split("*"))) if _PRODUCT.fullmatch(text) else text
