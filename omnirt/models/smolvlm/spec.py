"""Cuts pictures into tiles and gives each its rows in the prompt. A step encodes one tile."""

from collections.abc import Callable, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image
from torch import Tensor

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.causal_lm.spec import CausalLMSpec
from omnirt.pipelines.chat import typed_parts
from omnirt.protocol.inputs import ImageInput
from omnirt.protocol.stage import Append, MultiModalItem, TokenInputs, Update
from omnirt.runner.interfaces import EncoderSteps
from omnirt.text.prompt_tokenizer import Prompt, split

_IMAGE = "<image>"
_BORDER = "<fake_token_around_image>"


class SmolVlmSpec(CausalLMSpec):
    _prefix = "model.text_model."

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config: Any = checkpoint.config
        self._vision = config.vision_config
        self._patches: int = (self._vision.image_size // self._vision.patch_size) ** 2
        self._tile_rows: int = self._patches // config.scale_factor**2
        self._image_token: int = config.image_token_id
        self._preprocessing = (
            checkpoint.json("preprocessor_config.json", required=False)
            or checkpoint.json("processor_config.json")["image_processor"]
        )
        self.image_edge = self._preprocessing["size"]["longest_edge"]

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        per_patch: int = 8 * self._vision.hidden_size + 2 * self._vision.intermediate_size
        return super().working_bytes(dtype, requests, rows) + 4 * self._patches * per_patch

    def profile_inputs(self, scheduler_config: SchedulerConfig) -> list[Update]:
        edge = self._vision.image_size
        tile = MultiModalItem(torch.zeros(3, edge, edge, dtype=torch.uint8), length=self._tile_rows)
        return [Append(TokenInputs([0] * tile.length, [tile])), *super().profile_inputs(scheduler_config)[1:]]

    def tokenize(self, prompt: Prompt, media: Sequence[MultiModalItem]) -> TokenInputs:
        token_ids = super().tokenize(prompt, media).token_ids
        rows = [row for row, token in enumerate(token_ids) if token == self._image_token]
        offsets = rows[:: self._tile_rows]
        return TokenInputs(
            token_ids, [replace(tile, offset=offset) for tile, offset in zip(media, offsets, strict=True)]
        )

    def _content(self, parts: list[str | ImageInput]) -> object:
        return typed_parts(parts)

    def _place_pictures(self, prompt: Prompt, pictures: list[ImageInput]) -> tuple[Prompt, list[MultiModalItem]]:
        placed, *rest = split(prompt, self._image_token)
        if len(rest) != len(pictures):
            raise InvalidRequestError("the model's chat template drops or repeats a message with a picture", "messages")
        media, tile_text = [], _IMAGE * self._tile_rows
        for picture, after in zip(pictures, rest, strict=True):
            cut = self._processor(
                [[Image.fromarray(picture.pixels)]],
                do_image_splitting=picture.detailed,
                do_rescale=False,  # Tiles travel as bytes; the worker scales them.
                do_normalize=False,
                return_row_col_info=True,
            )
            text = ""
            for row in range(cut["rows"][0][0]):
                columns = range(cut["cols"][0][0])
                text += "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile_text}" for column in columns) + "\n"
            text += ("\n" if cut["rows"][0][0] else "") + f"{_BORDER}<global-img>{tile_text}{_BORDER}"
            placed += [*self.prompt_tokenizer.parse(text), *after]
            for tile in cut["pixel_values"][0]:
                pixels = np.array(tile, np.uint8, order="C")
                media.append(
                    MultiModalItem(torch.from_numpy(pixels), blake2b(pixels.data).digest(), length=self._tile_rows)
                )
        return placed, media

    @cached_property
    def _processor(self) -> Any:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        return Idefics3ImageProcessorPil.from_dict(dict(self._preprocessing))

    def _load_encoder(self, weights: Weights) -> Callable[[MultiModalItem], EncoderSteps]:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        config: Any = self.checkpoint.config
        tower: Any = weights.module(lambda: Idefics3VisionTransformer(self._vision), "model.vision_model.")
        connector = weights.module(lambda: Idefics3Connector(config), "model.connector.")
        upload, dtype = weights.platform.upload, weights.dtype
        mean, std = (upload(torch.tensor(self._preprocessing[key]))[:, None, None] for key in _STATISTICS)

        def embed(tile: MultiModalItem) -> EncoderSteps:  # [3, size, size] uint8
            pixels = ((upload(tile.data) / 255 - mean) / std).to(dtype)
            # A tile is always whole, so it needs none of the masks that the tower makes on the host and waits for.
            patches = tower.embeddings.patch_embedding(pixels[None]).flatten(2).mT
            hidden = patches + tower.embeddings.position_embedding.weight
            for layer in tower.encoder.layers:
                yield
                hidden = hidden + layer.self_attn(hidden_states=layer.layer_norm1(hidden), attention_mask=None)[0]
                yield
                hidden = hidden + layer.mlp(layer.layer_norm2(hidden))
            embeddings: Tensor = connector(tower.post_layernorm(hidden))[0]
            return embeddings

        return embed


_STATISTICS = ("image_mean", "image_std")
