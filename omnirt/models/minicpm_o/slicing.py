"""A picture as an overview and a grid of slices, each of about the area that the vision encoder was trained on."""

import math
from typing import Annotated

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.minicpm_o.config import Amount, Size


class Preprocessing(Struct, frozen=True):
    max_slice_nums: Annotated[int, Meta(gt=0, le=64)] = 9
    scale_resolution: Annotated[int, Meta(ge=64, le=4096)] = 448
    patch_size: Size = 14
    slice_mode: bool = True
    use_image_id: bool = False
    norm_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    norm_std: tuple[Amount, Amount, Amount] = (0.5, 0.5, 0.5)


def read_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    try:
        return msgspec.convert(checkpoint.json("preprocessor_config.json"), Preprocessing)
    except msgspec.ValidationError as error:
        raise ConfigError(f"preprocessor_config.json of {checkpoint.source}: {error}") from error


def grid(width: int, height: int, settings: Preprocessing) -> tuple[int, int]:
    """Its columns and rows; none if the overview shows all that there is."""
    most = settings.max_slice_nums if settings.slice_mode else 1
    count = min(math.ceil(width * height / settings.scale_resolution**2), most)
    if count == 1:
        return 0, 0
    counts = [each for each in (count - 1, count, count + 1) if 1 < each <= most]
    grids = [(across, each // across) for each in counts for across in range(1, each + 1) if not each % across]
    return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))


def fitted(width: float, height: float, settings: Preprocessing) -> tuple[int, int]:
    aspect, patch = width / height, settings.patch_size
    height = max(1, int(settings.scale_resolution / math.sqrt(aspect)))
    return _multiple(int(height * aspect), patch), _multiple(height, patch)


def overview(pixels: NDArray[np.uint8], settings: Preprocessing) -> Tensor:
    """[height, width, 3] uint8, in whole patches; and so is each slice."""
    return _resized(pixels, *fitted(pixels.shape[1], pixels.shape[0], settings))


def slices(pixels: NDArray[np.uint8], settings: Preprocessing) -> list[list[Tensor]]:
    height, width, _ = pixels.shape
    columns, rows = grid(width, height, settings)
    if not rows:
        return []
    width, height = fitted(_multiple(width, columns) / columns, _multiple(height, rows) / rows, settings)
    whole = _resized(pixels, columns * width, rows * height)
    return [
        [each.clone(memory_format=torch.contiguous_format) for each in row.split(width, 1)]
        for row in whole.split(height)
    ]


def _multiple(length: int, step: int) -> int:
    return max(1, round(length / step)) * step


def _resized(pixels: NDArray[np.uint8], width: int, height: int) -> Tensor:
    return torch.from_numpy(np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)))
