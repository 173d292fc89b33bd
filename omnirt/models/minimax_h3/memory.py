"""What one rank needs beside its weights, for the largest request that H3's limits allow."""

import math
from typing import Any, NamedTuple

import torch

from omnirt.models.minimax_h3.inputs import FPS, SAMPLE_RATE
from omnirt.models.minimax_h3.parts import Parts
from omnirt.models.minimax_h3.prompt import MOST_TOKENS
from omnirt.models.minimax_h3.references_limits import MOST, RATIOS
from omnirt.models.minimax_h3.request import SERVED
from omnirt.models.minimax_h3.request_sizes import FRAMES
from omnirt.models.minimax_h3.video_vae import Tiling, clips_a_step
from omnirt.parallel.mesh import ParallelConfig

_FRAMES = FRAMES[1]
_LATENT_FRAMES = _FRAMES // 17 * 5 + 2
_SOUND_ROWS = 2 * math.ceil(_FRAMES / FPS * 40)
_SIGHTS = _FRAMES // FPS + MOST["video"]  # a pair of frames a second, and what is left of each clip
_LABELS = 1024  # tokens, even if each is a byte
_FLOAT = 4


class Largest(NamedTuple):
    """In rows."""

    text: int  # with its pictures
    video: int
    audio: int
    pictured: int  # of the text
    picture: int  # the largest one


def _sizes(parts: Parts) -> set[tuple[int, int]]:
    """Sides are rounded, so some shapes exceed the canvas."""
    return {parts.canvas.video_size(percent, 100) for percent in range(100, 401)}


def largest(parts: Parts) -> Largest:
    cell, tasks = parts.presenter.cell**2, SERVED[parts.task]
    frame = max(map(math.prod, _sizes(parts))) // cell
    video, audio, pictured, picture = _LATENT_FRAMES * frame, _SOUND_ROWS, 0, 0
    if "ref2va" in tasks:  # 15 s each of clips, of their soundtracks and of sound
        image = math.prod(parts.canvas.image_size(RATIOS[1], 1)) // cell
        video, audio = 2 * video + MOST["image"] * image, 3 * audio
        pictured, picture = MOST["image"] * image + _SIGHTS * frame, max(image, frame)
    elif "fl2va" in tasks:
        video, pictured, picture = video + 2 * frame, 2 * frame, frame
    return Largest(MOST_TOKENS + _LABELS + pictured, video, audio, pictured, picture)


def working_bytes(parts: Parts, parallel_config: ParallelConfig, dtype: torch.dtype, requests: int) -> int:
    """Steps run one at a time, so only the heaviest counts. Any request may ask for the step cache."""
    rows, size = largest(parts), dtype.itemsize
    dit = next(iter(parts.dits.values())).config
    own = -(-(rows.text + rows.video + rows.audio) // (parallel_config.ulysses * parallel_config.ring))
    steps = (
        denoising_bytes(dit, rows, parallel_config, size),
        reading_bytes(parts.language.config, rows, parallel_config.text, size),
        video_vae_bytes(parts, parallel_config.vae, size),
        audio_vae_bytes(parts.audio_vae.config),
    )
    return max(steps) + requests * 2 * own * int(dit.hidden_size) * size


def denoising_bytes(config: Any, rows: Largest, parallel_config: ParallelConfig, size: int) -> int:
    """Every rank embeds all the rows and refines all the text, before it takes its share."""
    width, total = config.hidden_size, rows.text + rows.video + rows.audio
    own = -(-total // (parallel_config.ulysses * parallel_config.ring))
    heads = config.num_attention_heads * config.attention_head_dim
    inner = max(4 * config.ffn_dim, 9 * heads) // parallel_config.tensor
    kept = (rows.video + rows.audio) * width * _FLOAT + rows.text * (width + config.text_dim) * size
    kept += total * (3 * config.in_channels * math.prod(config.patch_size) + 12 * config.rope_freq_dim) * _FLOAT
    refining = rows.text * (4 * width + inner)
    packing = (2 * total + rows.video) * width
    block = total * width + own * (7 * width + inner)
    return int(kept + max(refining, packing, block) * size)


def reading_bytes(config: Any, rows: Largest, ranks: int, size: int) -> int:
    text, vision = config.text_config, config.vision_config
    features = (1 + len(vision.deepstack_visual_indexes)) * text.hidden_size * size
    patches = rows.picture * vision.spatial_merge_size**2
    seeing = patches * (2 * vision.intermediate_size * size + 8 * vision.hidden_size * _FLOAT)
    inner = max(3 * text.intermediate_size, 6 * text.num_attention_heads * text.head_dim) // ranks
    layer = rows.text * (text.hidden_size * (5 * size + 2 * _FLOAT) + inner * size)
    return int(max(seeing + (ranks + 2) * rows.picture * features, layer + rows.pictured * features))


def video_vae_bytes(parts: Parts, ranks: int, size: int) -> int:
    vae = parts.vae.blank
    config, tile = vae.config, vae.tile_sample_min_height * vae.tile_sample_min_width
    most = max(len(Tiling(vae, height, width)) for width, height in _sizes(parts))
    tiles = max(count * clips_a_step(count, ranks) for count in range(1, most + 1))
    frames = (vae.tokens_chunk_size + vae.token_overlap) * vae.temporal_compression_ratio
    width = config.decoder_num_attention_heads * config.decoder_attention_head_dim
    rows = frames * tile // (vae.temporal_compression_ratio * vae.spatial_compression_ratio**2)
    decoding = 4 * tiles * 3 * frames * tile * size + rows * width * (6 + 4 * config.decoder_ffn_mult) * _FLOAT
    encoding = 6 * config.clip_length * tile * config.block_out_channels[0] * _FLOAT
    return int(max(decoding, encoding if parts.vision else 0))


def audio_vae_bytes(config: Any) -> int:
    """Its widest layer is the encoder's first."""
    return int(6 * 2 * (_FRAMES * SAMPLE_RATE // FPS) * config.encoder_dim * _FLOAT)
