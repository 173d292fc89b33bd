"""Qwen3-VL, as far as the layer whose output the DiT reads. Ranks share its weights, and take its pictures in turn."""

from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.common.diffusion.component import Component
from omnirt.models.common.qwen3_vision import VisionEncoder
from omnirt.models.minimax_h3.inputs import H3Inputs
from omnirt.models.minimax_h3.prompt import Presenter, Sight
from omnirt.parallel.tiles import spread
from omnirt.pipelines.diffusion import LoadContext
from omnirt.protocol.stage import OutputItem
from omnirt.text.prompt_tokenizer import PromptTokenizer

LAYERS = 50
_KIND = "Qwen3VLForConditionalGeneration"
_STYLES = {"colwise": "self_attn.q self_attn.k self_attn.v mlp.gate mlp.up", "rowwise": "self_attn.o mlp.down"}
_PLAN = {f"model.language_model.layers.*.{name}_proj": style for style in _STYLES for name in _STYLES[style].split()}


class Reading(NamedTuple):
    """On the host."""

    hidden: Tensor  # [1, rows, width]
    pictured: Tensor  # [rows] bool: a picture's, or one of the marks around it


class _Attention(nn.Module):
    """In the place of transformers', which leaves grouped heads to SDPA, where not every device has them."""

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
        keys, values = (part.repeat_interleave(queries.shape[1] // keys.shape[1], 1) for part in (keys, values))
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return self.o_proj(attended.transpose(1, 2).flatten(2)), None


def _keep_language(root: Any) -> None:
    language = root.model.language_model
    if len(language.layers) < LAYERS:
        raise ConfigError(f"MiniMax-H3 reads layer {LAYERS} of its text_encoder, which has only {len(language.layers)}")
    del root.lm_head, root.model.visual, language.layers[LAYERS:]
    language.norm = nn.Identity()
    for layer in language.layers:
        layer.self_attn = _Attention(layer.self_attn)


def _keep_vision(root: Any) -> None:
    del root.lm_head, root.model.language_model


def language_model(checkpoint: Checkpoint) -> Component:
    return Component(checkpoint, "text_encoder", _KIND, plan=_PLAN, adapt=_keep_language)


def vision_tower(checkpoint: Checkpoint) -> Component:
    """It is small, so every rank keeps all of it on its device."""
    return Component(checkpoint, "text_encoder", _KIND, adapt=_keep_vision)


class TextEncoder:
    def __init__(
        self,
        language: Component,
        vision: Component | None,
        presenter: Presenter,
        tokenizer: PromptTokenizer,
        studio: LoadContext,
    ) -> None:
        self._presenter, self._tokenizer, self._config = presenter, tokenizer, language.config
        self._platform, self._group = studio.platform, studio.mesh.text
        self._language = language.load(studio, self._group, studio.diffusion_config.offload).module.model.language_model
        if vision:
            tower = vision.load(studio).module.model.visual
            mergers, preprocessing = tower.deepstack_merger_list, presenter.preprocessing
            self._see = VisionEncoder(tower, mergers, studio.platform, studio.dtype, preprocessing)

    def read(self, order: H3Inputs) -> Generator[list[OutputItem], None, Reading]:
        parts = list(self._presenter.parts(order))
        sights, seen = [part for part in parts if isinstance(part, Sight)], list[Tensor]()
        for first in range(0, len(sights), self._group.size):
            some = sights[first : first + self._group.size]
            seen += self._platform.download(*spread(partial(self._look, some), len(some), self._group))()
            yield []
        tokens, positions, inside = self._lay_out(parts)
        hidden = self._run(tokens, positions, inside, seen)
        return Reading(self._platform.download(hidden)()[0], inside | inside.roll(1) | inside.roll(-1))

    def _look(self, sights: Sequence[Sight], index: int) -> Tensor:
        return self._see(sights[index].pixels())

    def _lay_out(self, parts: Sequence[str | Sight]) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, their M-RoPE positions [3, rows], and which of them a picture's rows replace."""
        tokens, inside, positions, config = list[int](), list[bool](), list[Tensor](), self._config

        def add(ids: Sequence[int], offsets: Tensor | None = None) -> None:
            tokens.extend(ids)
            inside.extend([offsets is not None] * len(ids))
            start = int(positions[-1].max()) + 1 if positions else 0
            positions.append(start + (torch.arange(len(ids)).expand(3, -1) if offsets is None else offsets))

        for part in parts:
            if isinstance(part, str):
                add(self._tokenizer.encode([part]))
                continue
            sides = (1, part.height // self._presenter.cell, part.width // self._presenter.cell)
            grid = torch.cartesian_prod(*map(torch.arange, sides))
            add([config.vision_start_token_id])
            add([config.image_token_id] * len(grid), grid.T)
            add([config.vision_end_token_id])
        return torch.tensor(tokens), torch.cat(positions, dim=1), torch.tensor(inside)

    def _run(self, tokens: Tensor, positions: Tensor, inside: Tensor, seen: Sequence[Tensor]) -> Tensor:
        upload, pictures = self._platform.upload, {}
        hidden = self._language.embed_tokens(upload(tokens[None]))
        if seen:
            rows, *levels = upload(torch.cat(list(seen))).split(hidden.shape[2], dim=1)
            hidden.index_copy_(1, upload(inside.nonzero().flatten()), rows[None])
            pictures = {"visual_pos_masks": upload(inside[None]), "deepstack_visual_embeds": levels}
        places = upload(positions[:, None])
        last: Tensor = self._language(inputs_embeds=hidden, position_ids=places, use_cache=False, **pictures)[0]
        return last
