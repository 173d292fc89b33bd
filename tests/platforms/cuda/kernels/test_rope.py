import pytest
import torch

from omnirt.kernels import reference
from omnirt.kernels.operands import Rotary
from omnirt.kernels.triton.rope import rope, rope_table


def frequencies(head_dim):
    return 1e6 ** -(torch.arange(0, head_dim, 2) / head_dim)


@pytest.mark.parametrize(("tokens", "head_dim"), [(1, 64), (43, 24), (17, 80), (8, 128)])
@pytest.mark.parametrize("multimodal", [False, True], ids=["rope", "mrope"])
def test_table_matches_the_reference(tokens, head_dim, multimodal, assert_close):
    rotary = Rotary(frequencies(head_dim), 1.25, torch.float32, torch.randint(3, (head_dim // 2,)))
    positions = torch.randint(2**17, (3, 2 * tokens + 1))[:, 1::2]
    positions = positions if multimodal else positions[0]
    for actual, expected in zip(rope_table(positions, rotary), reference.rope_table(positions, rotary), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("tokens", "heads", "head_dim"), [(1, 1, 64), (43, 3, 24), (11, 3, 80), (4, 8, 128)])
def test_rotation_matches_the_reference(tokens, heads, head_dim, dtype, assert_close):
    x = torch.randn(tokens, heads + 2, head_dim, dtype=dtype)[:, 1:-1]
    cos, sin = reference.rope_table(torch.randint(4096, (tokens,)), Rotary(frequencies(head_dim), 1.0, dtype))
    assert_close(rope(x, cos, sin), reference.rope(x, cos, sin))


def qwen2_vl():
    from transformers.models.qwen2_vl import modeling_qwen2_vl as model
    from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLTextConfig

    sections = [16, 24, 24]
    parameters = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    config = Qwen2VLTextConfig(hidden_size=256, num_attention_heads=2, rope_parameters=parameters)
    embedding = model.Qwen2VLRotaryEmbedding(config)

    def rotate(x, positions):
        cos, sin = embedding(x, positions)
        if cos.ndim == 4:  # Some versions of transformers choose the axes only as they rotate.
            return model.apply_multimodal_rotary_pos_emb(x, x, cos, sin, sections)[0]
        return model.apply_rotary_pos_emb(x, x, cos, sin)[0]

    return rotate, embedding.inv_freq, [0] * 16 + [1] * 24 + [2] * 24


def qwen3_vl():
    from transformers.models.qwen3_vl import modeling_qwen3_vl as model
    from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLTextConfig

    parameters = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    embedding = model.Qwen3VLTextRotaryEmbedding(Qwen3VLTextConfig(head_dim=128, rope_parameters=parameters))

    def rotate(x, positions):
        return model.apply_rotary_pos_emb(x, x, *embedding(x, positions))[0]

    return rotate, embedding.inv_freq, [0, 1, 2] * 20 + [0] * 4


@pytest.mark.parametrize("family", [qwen2_vl, qwen3_vl])
@pytest.mark.parametrize(
    ("make_table", "apply"), [(reference.rope_table, reference.rope), (rope_table, rope)], ids=["reference", "kernel"]
)
def test_mrope_matches_transformers(family, make_table, apply, assert_close):
    rotate, inverse_frequencies, axes = family()
    x, positions = torch.randn(19, 2, 128), torch.randint(4096, (3, 19))
    expected = rotate(x.transpose(0, 1)[None], positions[:, None])[0].transpose(0, 1)
    rotary = Rotary(inverse_frequencies, 1.0, x.dtype, torch.tensor(axes))
    assert_close(apply(x, *make_table(positions, rotary)), expected)
