"""H3's text encoder: Qwen3-VL up to the layer that the DiT reads. Ranks shard its weights and split its images."""

from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.component import Component
from omnirt.models.common.diffusion.tensor_parallel import make_tp_plan
from omnirt.models.common.qwen3_vision import Qwen3VisionEncoder
from omnirt.models.minimax_h3.inputs import H3Inputs
from omnirt.models.minimax_h3.processor import H3Processor, VisionSegment
from omnirt.parallel.sharding import map_tiles
from omnirt.pipelines.diffusion import LoadContext
from omnirt.protocol.outputs import OutputItem
from omnirt.text.prompt_tokenizer import PromptTokenizer

LAYERS = 50
_CLASS_NAME = "Qwen3VLForConditionalGeneration"
_TP_PLAN = make_tp_plan(
    "model.language_model.layers.*.*", colwise="q_proj k_proj v_proj gate_proj up_proj", rowwise="o_proj down_proj"
)


class PromptEmbeddings(NamedTuple):
    """The text encoder's output, on the host."""

    hidden: Tensor  # [1, tokens, width]
    is_vision: Tensor  # [tokens] bool: an image token, or a marker around an image


class _RepeatedKVAttention(nn.Module):
    """Replaces transformers' attention, which relies on SDPA's `enable_gqa`; not every device supports that."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.head_dim: int = original.head_dim
        self.q_proj, self.k_proj, self.v_proj = original.q_proj, original.k_proj, original.v_proj
        self.q_norm, self.k_norm, self.o_proj = original.q_norm, original.k_norm, original.o_proj

    def forward(self, hidden_states: Tensor, position_embeddings: Sequence[Tensor], **_: Any) -> tuple[Tensor, None]:
        from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb

        queries, keys, values = (
            project(hidden_states).unflatten(2, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = apply_rotary_pos_emb(self.q_norm(queries), self.k_norm(keys), *position_embeddings)
        keys, values = (x.repeat_interleave(queries.shape[1] // keys.shape[1], 1) for x in (keys, values))
        output = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return self.o_proj(output.transpose(1, 2).flatten(2)), None


def _keep_language(root: Any) -> None:
    language = root.model.language_model
    if len(language.layers) < LAYERS:
        raise ConfigError(f"MiniMax-H3 reads layer {LAYERS} of its text_encoder, which has only {len(language.layers)}")
    del root.lm_head, root.model.visual, language.layers[LAYERS:]
    language.norm = nn.Identity()
    for layer in language.layers:
        layer.self_attn = _RepeatedKVAttention(layer.self_attn)


def _keep_vision(root: Any) -> None:
    del root.lm_head, root.model.language_model


def language_component(checkpoint: Checkpoint) -> Component:
    return Component(checkpoint, "text_encoder", _CLASS_NAME, tp_plan=_TP_PLAN, adapt=_keep_language)


def vision_component(checkpoint: Checkpoint) -> Component:
    """The vision tower is small, so it is replicated and never offloaded."""
    return Component(checkpoint, "text_encoder", _CLASS_NAME, adapt=_keep_vision)


class H3TextEncoder:
    """Turns a request's prompt, images and video frames into the DiT's text conditioning."""

    def __init__(
        self,
        language: Component,
        vision: Component | None,
        processor: H3Processor,
        tokenizer: PromptTokenizer,
        context: LoadContext,
    ) -> None:
        self._processor, self._tokenizer, self._config = processor, tokenizer, language.config
        self._platform, self._group = context.platform, context.mesh.text
        loaded = language.load(context, self._group, context.diffusion_config.offload)
        self._language = loaded.module.model.language_model
        if vision:
            tower = vision.load(context).module.model.visual
            mergers, config = tower.deepstack_merger_list, processor.preprocessor_config
            self._vision = Qwen3VisionEncoder(tower, mergers, context.platform, context.dtype, config)

    def encode(self, inputs: H3Inputs) -> Generator[list[OutputItem], None, PromptEmbeddings]:
        """Encode one image on each rank per step, and then run the language model."""
        segments = list(self._processor.segments(inputs))
        images = [segment for segment in segments if isinstance(segment, VisionSegment)]
        features: list[Tensor] = []
        for start in range(0, len(images), self._group.size):
            batch = images[start : start + self._group.size]
            features += self._platform.download(
                *map_tiles(partial(self._encode_image, batch), len(batch), self._group)
            )()
            yield []
        token_ids, positions, is_image = self._tokenize(segments)
        hidden = self._run_language_model(token_ids, positions, is_image, features)
        return PromptEmbeddings(self._platform.download(hidden)()[0], is_image | is_image.roll(1) | is_image.roll(-1))

    def _encode_image(self, images: Sequence[VisionSegment], index: int) -> Tensor:
        return self._vision(images[index].pixels())

    def _tokenize(self, segments: Sequence[str | VisionSegment]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the token ids, their M-RoPE positions [3, tokens], and a mask of the image placeholders."""
        token_ids, is_image, positions = list[int](), list[bool](), list[Tensor]()

        def append(ids: Sequence[int], grid: Tensor | None = None) -> None:
            token_ids.extend(ids)
            is_image.extend([grid is not None] * len(ids))
            start = int(positions[-1].max()) + 1 if positions else 0
            positions.append(start + (torch.arange(len(ids)).expand(3, -1) if grid is None else grid))

        for segment in segments:
            if isinstance(segment, str):
                append(self._tokenizer.encode([segment]))
                continue
            shape = (1, segment.height // self._processor.token_side, segment.width // self._processor.token_side)
            grid = torch.cartesian_prod(*map(torch.arange, shape))
            append([self._config.vision_start_token_id])
            append([self._config.image_token_id] * len(grid), grid.T)
            append([self._config.vision_end_token_id])
        return torch.tensor(token_ids), torch.cat(positions, dim=1), torch.tensor(is_image)

    def _run_language_model(
        self, token_ids: Tensor, positions: Tensor, is_image: Tensor, features: Sequence[Tensor]
    ) -> Tensor:
        upload, kwargs = self._platform.upload, {}
        hidden = self._language.embed_tokens(upload(token_ids[None]))
        if features:
            embeddings, *deepstack = upload(torch.cat(list(features))).split(hidden.shape[2], dim=1)
            hidden.index_copy_(1, upload(is_image.nonzero().flatten()), embeddings[None])
            kwargs = {"visual_pos_masks": upload(is_image[None]), "deepstack_visual_embeds": deepstack}
        position_ids = upload(positions[:, None])
        output: Tensor = self._language(inputs_embeds=hidden, position_ids=position_ids, use_cache=False, **kwargs)[0]
        return output
