"""FP4 matrices: their values, their slices, and each kernel on them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from blockq_kernels import QuantizedMatrix, dequantize, embedding, linear, pack, unpack
from blockq_kernels.bitstream import join_bytes
from blockq_kernels.format import Format
from blockq_kernels.quantizers.matrix import quantize_to
from blockq_kernels.slicing import pad_rows, stack, take_columns, take_rows
from support.fp4 import ROOT
from support.matrices import (
    DEVICES,
    FP4_BLOCK_SIZES,
    HALF_TYPES,
    check_both_operators,
    randn,
    random_fp4,
    random_matrix,
)

each_kind = pytest.mark.parametrize("kind", FP4_BLOCK_SIZES)


def every_code(scales, kind, global_scales=None):
    """Each block has all 16 codes, and each code comes at each place of a word in some row."""
    (rows, blocks), size = scales.shape, FP4_BLOCK_SIZES[kind]
    codes = (torch.arange(rows)[:, None] + torch.arange(blocks * size)).byte() % 16
    packed = join_bytes(codes, 4).view(rows, blocks, -1)
    fp4 = {"kind": kind, "global_scales": global_scales}
    return QuantizedMatrix(packed, scales, columns=blocks * size, block_size=size, **fp4)


def test_codes_have_the_values_of_ml_dtypes():
    float4 = pytest.importorskip("ml_dtypes").float4_e2m1fn
    want = torch.arange(16).byte().numpy().view(float4).astype("float32")
    assert dequantize(every_code(torch.ones(1, 1), "mxfp4"))[0, :16].tolist() == want.tolist()


@each_kind
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_every_code_decodes_exactly_under_every_scale(hopper, kind, dtype):
    if kind == "nvfp4":
        scales = torch.arange(127).byte().view(torch.float8_e4m3fn).to(dtype).expand(32, -1)
        matrix = every_code(scales, kind, torch.logspace(-9, 1, 32))
    else:
        peaks = torch.linspace(*{torch.bfloat16: (-100, 124), torch.float16: (0, 13)}[dtype], 32)
        matrix = every_code((peaks.round()[:, None] - torch.arange(25)).exp2().to(dtype), kind)
    matrix, picks = matrix.to(hopper), torch.arange(7, matrix.columns, 61, device=hopper)
    weight, want = pack(matrix), dequantize(matrix)
    assert torch.equal(embedding(torch.arange(32, device=hopper), weight), want)
    assert torch.equal(linear(F.one_hot(picks, matrix.columns).to(dtype), weight), want.T[picks])


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_lookup_gives_the_weights_that_modelopt_decodes(hopper, dtype):
    """Its global scales put many next to a tie, where the order of the products shows."""
    folder, name = ROOT / "modelopt_nvfp4", "model.layers.0.mlp.down_proj.weight"
    stored, want = load_file(folder / "model.safetensors"), load_file(folder / "expected")[name]
    (rows, columns), scales = want.shape, stored[f"{name}_scale"].to(dtype)
    fp4 = {"kind": "nvfp4", "global_scales": stored[f"{name}_scale_2"].repeat(rows)}
    codes = stored[name].view(*scales.shape, -1)
    table = pack(QuantizedMatrix(codes, scales, columns=columns, block_size=16, **fp4).to(hopper))
    assert torch.equal(embedding(torch.arange(rows, device=hopper), table).cpu(), want.to(dtype))


@each_kind
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "block_size"),
    [(203, 1111, torch.float16, 32), (3001, 360, torch.bfloat16, 16)],
)
def test_odd_shapes(device, kind, rows, columns, dtype, block_size):
    check_both_operators(random_fp4(rows, columns, kind, dtype, device, block_size))


@each_kind
@pytest.mark.gpu
@pytest.mark.parametrize("card", [None, "as_small_sm80"])
def test_a_real_layer(request, card, kind):
    matrix = random_fp4(5760, 2880, kind, device="cuda")
    if card:
        request.getfixturevalue(card)
    if kind == "nvfp4":
        # Tensor cores truncate their sums, which the bound allows for only if many blocks count.
        matrix = replace(matrix, scales=matrix.scales.clamp(min=32))
    if card and kind == "nvfp4":  # cuBLAS gets the weights of `dequantize`, which these keep exact
        powers = 1 << (torch.arange(5760, device="cuda") % 4)
        matrix = replace(matrix, global_scales=powers / 2**13)
    check_both_operators(matrix)


@each_kind
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32])
def test_unpack_gives_back_the_scales(kind, dtype):
    matrix = random_fp4(37, 203, kind, dtype)
    back = unpack(pack(matrix))
    assert back.format == matrix.format
    assert torch.equal(back.scales, matrix.scales)
    assert kind == "mxfp4" or torch.equal(back.global_scales, matrix.global_scales)
    assert torch.equal(dequantize(back), dequantize(matrix))


def test_only_a_block_too_small_for_its_rows_sums_is_dropped():
    matrix = every_code(torch.tensor([[1, 2**-24, 2**-25, 0], [2**-127] * 4]).bfloat16(), "mxfp4")
    want = dequantize(matrix)
    want[0, 64:] = 0
    assert torch.equal(embedding(torch.arange(2), pack(matrix)), want)


@each_kind
def test_packed_weights_take_their_stored_bytes_and_four_more_a_row(kind):
    stored = 2880 // 2 + 2880 // FP4_BLOCK_SIZES[kind]
    assert pack(random_fp4(64, 2880, kind)).data.nbytes == 64 * (stored + 4)


@each_kind
@pytest.mark.parametrize(("start", "stop"), [(0, 96), (48, 144), (40, 203)])
def test_cuts_and_stacks_keep_each_rows_weights(kind, start, stop):
    parts = [random_fp4(rows, 203, kind) for rows in (5, 20)]
    whole = torch.cat([*map(dequantize, parts), torch.zeros(1, 203)])
    order = torch.arange(26).flip(0)
    shard = take_columns(take_rows(pad_rows(stack(parts), 1), order), start, stop)
    x = torch.eye(stop - start, dtype=torch.bfloat16)
    y = linear(x if shard.inputs is None else x[:, shard.inputs], pack(shard.matrix))
    assert torch.equal(y.T, whole[order, start:stop])


@each_kind
def test_rounding_to_fp4_is_about_as_close_as_four_bits_can_be(kind):
    weight = randn(40, 203) * torch.logspace(-3, 3, 40)[:, None]
    matrix = quantize_to(weight, Format.fp4(kind))
    assert ((dequantize(unpack(pack(matrix))) - weight).norm(dim=1) < weight.norm(dim=1) / 6).all()


@each_kind
@pytest.mark.parametrize("factor", [-1, 1.0625])
def test_a_scale_that_eight_bits_cannot_hold_is_refused(kind, factor):
    matrix = random_fp4(16, 64, kind)
    with pytest.raises(ValueError, match="FP4 scales must be"):
        pack(replace(matrix, scales=torch.full_like(matrix.scales, factor)))


def test_what_fp4_lacks_is_refused():
    with pytest.raises(ValueError, match="mxfp4 has 4 bits"):
        replace(random_matrix(16, 64), kind="mxfp4")
    with pytest.raises(ValueError, match="global_scales must be given"):
        replace(random_fp4(16, 64, "nvfp4"), global_scales=None)
    with pytest.raises(ValueError, match="int and mxfp4 codes cannot be stacked"):
        stack([random_fp4(16, 64, "mxfp4"), random_matrix(16, 64)])
