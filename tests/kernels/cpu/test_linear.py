import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from omnirt.kernels import reference
from omnirt.kernels.cpu.linear import PackedLinear, PackedMatrix


def random_weight(outputs, inputs):
    return (torch.randn(outputs, inputs) * inputs**-0.5).bfloat16()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (15, 7), (16, 16), (33, 31), (64, 50), (105, 130)])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("int8", [False, True])
def test_ragged_shapes_match_the_reference_in_float32(library, outputs, inputs, biased, int8):
    weight, bias = random_weight(outputs, inputs), torch.randn(outputs).bfloat16() if biased else None
    linear = PackedLinear(library, weight, bias, int8)
    if int8:
        levels, scales = reference.quantize(weight)
        weight = levels * scales[:, None]
    for rows in [*range(15), 25, 149, 301]:
        x = torch.randn(rows, inputs).bfloat16()
        expected = reference.linear(x.float(), weight.float(), bias.float() if biased else None)
        assert_close(linear(x.float()), expected)
        assert torch.equal(linear(x), linear(x.float()).bfloat16())


def test_each_output_is_quantized_to_its_own_nearest_levels():
    levels, scales = reference.quantize(torch.tensor([[0, 0, 0], [254, -2.8, 3.2], [-127 / 64, 1, 0]]))
    assert levels.tolist() == [[0, 0, 0], [127, -1, 2], [-127, 64, 0]] and scales.tolist() == [0, 2, 1 / 64]


def test_a_weight_larger_than_a_huge_page_matches_the_reference(library):
    weight, x = random_weight(4099, 288), torch.randn(3, 288)
    assert_close(PackedLinear(library, weight)(x), reference.linear(x, weight), atol=0.02, rtol=0.01)


def test_leading_dimensions_and_strides_do_not_matter(library):
    weight = random_weight(24, 40).T
    linear = PackedLinear(library, weight)
    x = torch.randn(5, 3, 48).bfloat16().transpose(0, 1)[..., ::2]
    assert_close(linear(x), reference.linear(x, weight))
    assert torch.equal(linear(x[1, 2]), linear(x)[1, 2])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_row_does_not_depend_on_its_neighbours_or_the_threads(library, set_threads, threads):
    linear, x = PackedLinear(library, random_weight(200, 90)), torch.randn(31, 90)
    alone = torch.stack([linear(row) for row in x])
    x[7] = torch.nan
    set_threads(threads)
    together = linear(x)
    assert together[7].isnan().all()
    assert torch.equal(together[:7], alone[:7]) and torch.equal(together[8:], alone[8:])


def test_several_threads_may_call_at_once(library):
    linear, inputs = PackedLinear(library, random_weight(256, 128)), torch.randn(12, 9, 128)
    with ThreadPoolExecutor(3) as pool:
        assert torch.equal(torch.stack(list(pool.map(linear, inputs))), linear(inputs))


def test_the_original_weight_is_not_kept(library):
    weight = random_weight(32, 32)
    original = weakref.ref(weight.untyped_storage())
    linear = PackedLinear(library, weight)
    del weight
    assert original() is None
    assert linear(torch.ones(32)).isfinite().all()


@pytest.mark.parametrize("x", [torch.ones(2, 9), torch.ones(2, 8).half(), torch.ones(2, 8, device="meta")])
def test_a_wrong_input_is_refused(library, x):
    with pytest.raises(ValueError, match="x must be"):
        PackedLinear(library, random_weight(4, 8))(x)


def test_a_wrong_weight_or_bias_is_refused(library):
    with pytest.raises(ValueError, match="weight must be"):
        PackedLinear(library, torch.ones(4, 8))
    with pytest.raises(ValueError, match="at least one input"):
        PackedLinear(library, torch.ones(4, 0).bfloat16())
    with pytest.raises(ValueError, match="bias must be"):
        PackedLinear(library, random_weight(4, 8), torch.ones(3))


@pytest.mark.parametrize("spread", ["every value", "usual", "half zeros", "outliers"])
def test_every_weight_comes_back_to_the_bit(library, spread):
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    normal = every.where(every.isfinite() & (every.abs() >= torch.finfo(torch.bfloat16).tiny), 0)
    usual = random_weight(70, 440)
    weight = {
        "every value": torch.cat([normal, normal[torch.randperm(2**16)]]).view(-1, 64),
        "usual": usual,
        "half zeros": usual * (torch.rand(70, 440) < 0.5),
        "outliers": usual * 2 ** (torch.rand(440) ** 8 * 90).floor().bfloat16(),
    }[spread]
    assert torch.equal(PackedLinear(library, weight)(torch.eye(weight.shape[1])), weight.T.float())


def test_every_int8_level_comes_back_in_every_place(library):
    levels = ((torch.arange(255) + 7 * torch.arange(40)[:, None]) % 255 - 127).bfloat16()
    assert torch.equal(PackedLinear(library, levels, int8=True)(torch.eye(255)), levels.T.float())


def test_usual_weights_shrink_for_amx_and_none_grow(library, request):
    usual, noise = random_weight(64, 576), torch.randint(-(2**15), 2**15, (64, 576)).short().view(torch.bfloat16)
    share = 0.76 if request.node.callspec.id == "amx" else 1
    assert 0.75 * usual.nbytes <= PackedMatrix(library, usual, None).size <= share * usual.nbytes
    assert PackedMatrix(library, noise, None).size == noise.nbytes


@pytest.mark.parametrize("int8", [False, True])
def test_long_rows_are_summed_alike_at_every_height(library, int8):
    weight, x = random_weight(40, 4200), torch.randn(70, 4200).bfloat16().float()
    linear = PackedLinear(library, weight, int8=int8)
    levels, scales = reference.quantize(weight)
    together = linear(x)
    assert_close(together, x @ (levels * scales[:, None] if int8 else weight.float()).T, atol=3e-5, rtol=0)
    assert all(torch.equal(linear(x[:rows]), together[:rows]) for rows in (1, 16, 17, 32, 33))


def test_torch_and_the_kernels_take_turns_with_the_same_registers(library):
    weight, x = random_weight(256, 256), torch.randn(5, 256).bfloat16()
    linear, other = PackedLinear(library, weight), torch.randn(64, 256).bfloat16()
    ours, theirs = linear(x), other @ weight.T
    for _ in range(3):
        assert torch.equal(linear(x), ours) and torch.equal(other @ weight.T, theirs)
