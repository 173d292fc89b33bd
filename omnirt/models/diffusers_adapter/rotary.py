"""Qwen-Image's rotary embedding in real numbers. diffusers' is complex, which an Ascend card cannot compute in."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.models.common.diffusion.modules import Forward, around


def turn_in_real_numbers(platform: Platform, dit: Any) -> None:
    around(dit.pos_embed, partial(_turns, platform))
    for block in dit.transformer_blocks:
        block.attn.processor = _JointAttention()


def _turns(platform: Platform, forward: Forward, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """The picture's and the text's, [rows, head_dim], with each angle's cosine and sine side by side."""
    tables = forward(*args, **kwargs | {"device": torch.device("cpu")})
    return tuple(platform.upload(torch.view_as_real(table).flatten(1)) for table in tables)


def _turned(x: Tensor, turns: Tensor) -> Tensor:
    (real, imaginary), (cos, sin) = (part.unflatten(-1, (-1, 2)).unbind(-1) for part in (x, turns[:, None]))
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2).to(x.dtype)


class _JointAttention:
    """A processor of diffusers, for one prompt, which therefore has no padding."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,  # [1, rows, width]
        encoder_hidden_states: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        attention_mask: None = None,
        encoder_hidden_states_mask: None = None,
    ) -> tuple[Tensor, Tensor]:
        def joined(text: Forward, picture: Forward, norms: tuple[Forward, Forward] | None = None) -> Tensor:
            parts = [x.unflatten(-1, (attn.heads, -1)) for x in (text(encoder_hidden_states), picture(hidden_states))]
            return torch.cat([norm(x) for norm, x in zip(norms, parts, strict=True)] if norms else parts, 1)

        turns, text_rows = torch.cat(image_rotary_emb[::-1]), encoder_hidden_states.shape[1]
        q = _turned(joined(attn.add_q_proj, attn.to_q, (attn.norm_added_q, attn.norm_q)), turns)
        k = _turned(joined(attn.add_k_proj, attn.to_k, (attn.norm_added_k, attn.norm_k)), turns)
        v = joined(attn.add_v_proj, attn.to_v)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        output = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return attn.to_out[0](output[:, text_rows:]), attn.to_add_out(output[:, :text_rows])
