"""The Triton kernels on a GPU. Tests named `odd` are small enough for compute-sanitizer."""

import itertools
import subprocess
import sys

import pytest
import torch

from blockq_kernels import gather_block_quantized, matmul_nbits
from blockq_kernels.format import FLOAT_TYPES
from blockq_kernels.ort.checks import WIDTHS
from support.matrices import HALF_TYPES, randn
from support.ort_cases import (
    BLOCK_SIZES,
    assert_is_gather,
    assert_is_matmul,
    assert_same_bits,
    gather_case,
    matmul_case,
    on,
    random_bytes,
)

pytestmark = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = list(itertools.product(WIDTHS, FLOAT_TYPES))


@pytest.fixture(autouse=True)
def free_memory():
    yield
    torch.cuda.empty_cache()  # other test processes share the card


def check_gather(*arguments, **options):
    case = gather_case(*arguments, **options)
    assert_is_gather(gather_block_quantized(**on("cuda", case)), case)


def check_matmul(*arguments, **options):
    case = matmul_case(*arguments, **options)
    assert_is_matmul(matmul_nbits(**on("cuda", case)), case)


@pytest.mark.parametrize(("bits", "dtype"), FORMATS)
def test_gather_of_bytes(bits, dtype):
    for place, block_size in enumerate(BLOCK_SIZES):
        shape = (7, 2112) if place % 2 else (5, 3, 448)
        check_gather(shape, bits, block_size, dtype=dtype, zeros=place % 4 < 2)


@pytest.mark.parametrize("packing", ["uint4", "int4"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_gather_of_nibbles(packing, dtype):
    for zeros in (False, True):
        check_gather((7, 1056), 4, 32, packing, dtype=dtype, zeros=zeros)
        for axes in itertools.product(range(3), repeat=2):
            check_gather((19, 5, 35), 4, 16, packing, axes, dtype, zeros)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("block_size", [16, 32, 64, 128, 1024])  # every length of step
def test_matmul_of_half_types(bits, dtype, block_size):
    zeros = ("packed", None) if dtype == BF16 else (None, "packed")
    check_matmul(17, 100, 2096, bits, block_size, dtype, zeros[0])
    check_matmul(130, 100, 2096, bits, block_size, dtype, zeros[1], bias=False)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(
    ("tokens", "block_size", "dtype", "zeros", "groups"),
    [
        (17, 256, FP32, "packed", False),
        (130, 16, FP32, None, False),
        (130, 32, FP32, "float", True),
        (17, 16, BF16, "float", False),
        (130, 512, FP16, "float", False),
        (17, 32, FP16, None, True),
        (130, 64, BF16, "packed", True),
    ],
)
def test_matmul_in_float32(bits, tokens, block_size, dtype, zeros, groups):
    check_matmul(tokens, 100, 2096, bits, block_size, dtype, zeros, groups)


def test_float32_error_stays_small_over_a_long_sum():
    case = matmul_case(130, 64, 16384, block_size=16, zeros=None)
    case["a"], case["scales"] = case["a"].abs(), case["scales"].abs()
    case["b"] |= 0x88  # no product is negative, so truncation would pile up
    expected = matmul_nbits(**case)
    assert (matmul_nbits(**on("cuda", case)).cpu() - expected).abs().max() <= 1e-5 * expected.max()


def test_odd_gathers():
    check_gather((3, 1036), 2, 16, dtype=FP16, index_type=torch.int32)
    check_gather((3, 3, 38), 4, 32, dtype=BF16)
    check_gather((2, 1), 8, 1024)
    check_gather((3, 38), 4, 16, "int4", dtype=FP16)
    check_gather((19, 5, 35), 4, 16, "int4", (1, 0), FP16)


@pytest.mark.parametrize(
    "case",
    [
        (1, 1, 1, 4, 32, FP32, "packed"),
        (3, 33, 97, 2, 16, FP16, "packed"),
        (65, 67, 144, 4, 128, BF16, "packed"),
        (65, 5, 131, 8, 64, FP16, None),
        (35, 7, 71, 4, 32, BF16, "float", True),
    ],
)
def test_odd_products(case):
    check_matmul(*case)


@pytest.mark.parametrize(("packing", "width"), [("uint8", 2048), ("int4", 2047)])
def test_gathered_output_past_2_to_the_31(packing, width):
    case = gather_case((7, width), 4, 32, packing, dtype=FP16)
    period = on("cuda", case | {"indices": case["indices"].flatten()})
    expected = gather_block_quantized(**period)
    assert_is_gather(expected, period)
    repeats = 2**31 // expected.numel() + 2
    out = gather_block_quantized(**period | {"indices": period["indices"].repeat(repeats, 1)})
    assert all((part == expected).all() for part in out.split(4096))


def test_the_end_of_a_table_past_4_gibibytes():
    rows, columns, tail = 2**21 + 64, 4096, 64
    case = matmul_case(2, tail, columns, dtype=FP16, bias=False)
    large = on("cuda", case) | {"N": rows}
    for key in ("b", "scales", "zero_points"):
        large[key] = case[key].new_zeros(rows, *case[key].shape[1:], device="cuda")
        large[key][-tail:] = case[key]
    assert_is_matmul(matmul_nbits(**large)[:, -tail:], case)

    def last(count, table, shape, **options):
        """The last slices of `table`, seen as `shape` in all but its last axis."""
        data, scales, zeros = (
            table[key].view(*shape, -1) for key in ("b", "scales", "zero_points")
        )
        if options:
            data, zeros = data.flatten(), zeros.flatten()
            options["shape"] = (*shape, columns)
        indices = torch.arange(-count, 0, device=data.device)
        return gather_block_quantized(
            data, indices, scales, zeros, block_size=32, quantize_axis=-1, **options
        ).view(tail, columns)

    expected = last(tail, case, [tail])
    assert_same_bits(last(tail, large, [rows]), expected)
    assert_same_bits(last(1, large, [rows // tail, tail]), expected)  # a whole expert
    assert_same_bits(last(tail, large, [1, rows], packing="uint4", gather_axis=1), expected)


def test_more_token_tiles_than_65535_and_activations_past_2_to_the_31():
    case = matmul_case(130, 512, 512, dtype=FP16)
    period = on("cuda", case)
    expected = matmul_nbits(**period)
    assert_is_matmul(expected, case)
    repeats = 2**22 // 130 + 2
    out = matmul_nbits(**period | {"a": period["a"].repeat(repeats, 1, 1)})
    assert all((part == expected).all() for part in out.split(4096))


def both_operators(table, head):
    return matmul_nbits(**head | {"a": gather_block_quantized(**table)})


def test_a_side_stream():
    table = on("cuda", gather_case((9, 96), dtype=FP16))
    head = on("cuda", matmul_case(1, 16, 96, dtype=FP16))
    expected = both_operators(table, head)
    late = torch.zeros_like(table["scales"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a launch on another stream would overtake the copy
        got = both_operators(table | {"scales": late.copy_(table["scales"])}, head)
        torch.cuda.synchronize()
    assert_same_bits(got, expected)


@pytest.mark.parametrize(("packing", "width"), [("uint8", 64), ("uint4", 63)])
def test_a_first_call_under_capture(packing, width):
    # No other test has this block size, so the kernels are compiled and loaded in the capture.
    table = on("cuda", gather_case((9, width), 4, 2048, packing, dtype=BF16))
    head = on("cuda", matmul_case(1, 64, width, 4, 2048, BF16))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = both_operators(table, head)
    for seed in (7, 8):
        table["indices"].copy_(random_bytes(2, 11, seed=seed) % 9)
        table["scales"].copy_(randn(9, 1, seed=seed))
        graph.replay()
        assert_same_bits(out, both_operators(table, head))


REPLAY_WITH_A_STRAY_GROUP = """
import torch
from blockq_kernels import matmul_nbits, quantize

a = torch.randn(3, 96, dtype=torch.float16, device="cuda")
q, groups = quantize(a), torch.arange(96, dtype=torch.int32, device="cuda") % 3
inputs, sizes = (a, q.codes, q.scales, q.zero_points, groups), dict(K=96, N=3, block_size=32)
expected, graph = matmul_nbits(*inputs, **sizes), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = matmul_nbits(*inputs, **sizes)
graph.replay()
print(torch.equal(out, expected), flush=True)
groups[5] = 3
graph.replay()
print(out.tolist())
"""


def test_a_stray_g_idx_stops_a_graphs_replay():
    """In a process of its own, as a failed assertion ends all work on the GPU."""
    command = [sys.executable, "-c", REPLAY_WITH_A_STRAY_GROUP]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith("True\n"), done.stderr
    assert done.returncode != 0
    assert "device-side assert" in done.stderr


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    table, head = gather_case((9, 96), dtype=FP16), matmul_case(1, 16, 96, dtype=FP16)
    first, second = (both_operators(on(gpu, table), on(gpu, head)) for gpu in ("cuda:0", "cuda:1"))
    assert_same_bits(second, first)
