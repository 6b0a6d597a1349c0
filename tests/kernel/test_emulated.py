"""The CUDA kernels and their launchers, on the emulator of `tests/emulator/`."""

import pytest
import torch
import torch.nn.functional as F

from blockq_kernels import QuantizedMatrix, dequantize, embedding, linear, pack, reference
from blockq_kernels.bitstream import join_bytes
from blockq_kernels.epilogue import GATED_SILU
from blockq_kernels.heuristics.tiling import Tiling
from blockq_kernels.ops.add_norm import add_norm
from blockq_kernels.ops.moe import moe
from blockq_kernels.runtime import jit
from emulator import KernelFault, emulated, needs_compiler
from support.matrices import (
    CARDS,
    HALF_TYPES,
    RARER_CODES,
    assert_is_product,
    assert_rounded_once,
    exact_weights,
    randn,
    random_codes,
    random_matrix,
)
from support.mixtures import random_experts, random_routes

pytestmark = needs_compiler

A100, H100 = CARDS["sm_80"], CARDS["sm_90a"]
MMA = Tiling(16, 2, 2, 2, 3)
WGMMA = Tiling(32, 1, 4, 3, 4, wgmma=True)  # a cluster of three


def check_linear(matrix, tokens):
    dtype = matrix.scales.dtype
    x, bias = randn(tokens, matrix.columns, dtype=dtype), randn(matrix.rows, dtype=dtype)
    assert_is_product(linear(x, pack(matrix), bias), x, matrix, bias)


@pytest.mark.parametrize(
    ("gpu", "tiling", "tokens", "matrix", "kernels"),
    [
        (A100, None, 3, (37, 1111), "linear"),
        (A100, MMA, 21, (83, 715, 2, 16, False, torch.float16), "linear"),
        (H100, WGMMA, 45, (83, 1111), "linear"),
        (H100, Tiling(96, 2, 8, 1, 4, wgmma=True), 100, (270, 330, 8, 128, True), "linear"),
        (H100, None, 2, (20, 203, 4, 32, True, torch.float16, "cpu", 3), "project linear"),
        (A100, None, 3, (37, 1111, 4, 32, False, torch.bfloat16, "cpu", 0, True), "reorder linear"),
    ],
    ids=["decode", "mma", "wgmma in a cluster", "two warpgroups", "corrected", "reordered"],
)
def test_a_linear_of_an_odd_shape(gpu, tiling, tokens, matrix, kernels):
    with emulated(gpu, tiling) as launched:
        check_linear(random_matrix(*matrix), tokens)
    assert [variant.name for variant in launched] == kernels.split()
    assert launched[-1].cluster == (tiling.cluster if tiling else 1)


@pytest.mark.parametrize("codes", RARER_CODES)
@pytest.mark.parametrize(
    ("tiling", "dtype"),
    [(Tiling(8, 1, 1, 4, 3), torch.bfloat16), (MMA, torch.float16)],
    ids=["one strip", "two"],
)
def test_other_codes_in_a_linear_and_a_lookup(tiling, dtype, codes):
    matrix = random_codes(83, 715, codes, dtype)
    with emulated(A100, tiling):
        check_linear(matrix, 5)
        assert torch.equal(embedding(torch.arange(83), pack(matrix)), dequantize(matrix))


@pytest.mark.parametrize(
    ("tiling", "codes"),
    [(MMA, 4), (WGMMA, 4), *((Tiling(32, 2, 4, 2, 4, wgmma=True), each) for each in RARER_CODES)],
)
def test_a_gated_linear(tiling, codes):
    matrix = random_codes(160, 203, codes)
    weight, exact = pack(matrix), exact_weights(matrix)
    x, bias = randn(35, 203, dtype=torch.bfloat16), randn(160, dtype=torch.bfloat16)
    with emulated(H100, tiling) as launched:
        y = torch.ops.blockq.linear(x, weight.data, bias, weight.layout.key, GATED_SILU.key, 16)
    gate, up = (x.double() @ exact.T + bias).chunk(2, -1)
    gate_size, up_size = (x.double().abs() @ exact.abs().T + bias.abs()).chunk(2, -1)
    slack = 2**-20 * (gate_size * up.abs() + up_size * gate.abs())
    assert len(launched) == 1
    assert_rounded_once(y, F.silu(gate) * up, slack)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_every_code_and_zero_point_decodes_exactly_over_the_range_of_scales(dtype):
    limits, places = torch.finfo(dtype), torch.arange(256)
    tiniest = limits.smallest_normal * limits.eps
    scales = [tiniest, -limits.smallest_normal, 0, 1 / 3, -0.0123, 77, limits.max / 128, 1]
    scales = torch.tensor(scales, dtype=dtype).expand(256, -1)
    codes = places.byte().expand(256, -1).reshape(256, 8, -1)
    zero_points = join_bytes(places.byte()[:, None].expand(-1, 8), 8)
    matrix = QuantizedMatrix(codes, scales, zero_points, columns=256, bits=8)
    with emulated(A100) as launched:
        rows = embedding(places, pack(matrix))
    assert len(launched) == 1
    assert torch.equal(rows, dequantize(matrix))


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [
        (1, "moe_up moe_down_sum"),
        (20, "moe_sort moe_up moe_down moe_sum"),
        (70, "moe_sort moe_scatter moe_up moe_down moe_sum"),
        (420, "moe_sort moe_scatter persistent_gemm moe_down moe_sum"),
    ],
    ids=["direct, on mma", "gathered, on mma", "on wgmma", "persistent"],
)
@pytest.mark.parametrize(("codes", "weigh_input"), [(4, True), ("mxfp4", False)])
def test_experts(tokens, kernels, codes, weigh_input):
    experts = random_experts(4, 2, 331, 77, "cpu", bias=True, bits=codes, weigh_input=weigh_input)
    x, ids, weights = random_routes(tokens, experts)
    ids[::9, 0] = -1
    with emulated(H100) as launched:
        y = moe(x, ids, weights, experts)
    assert [variant.name for variant in launched] == kernels.split()
    # The reference rounds at the same two places, so only a near tie falls the other way.
    want, limits = reference.moe(x, ids, weights, experts, None).float(), torch.finfo(y.dtype)
    assert (y - want).abs().max() <= limits.eps * want.abs().max()
    assert (y - want).norm() <= limits.eps / 8 * want.norm()


def test_the_sum_and_its_norm():
    x, residual, gain = (randn(3, 4200, dtype=torch.float16, seed=n) for n in range(3))
    with emulated(H100) as launched:
        y, total = add_norm(x, residual, gain[0], 0.5)
    exact = F.rms_norm(x.double() + residual, (4200,), gain[0].double(), 0.5)
    assert len(launched) == 1
    assert torch.equal(total, x + residual)
    assert_rounded_once(y, exact, 2**-20 * exact.abs())


# ---- The emulator itself ----

PROBE = """
#include "ptx/sm90.cuh"
extern __shared__ __align__(1024) char shared[];
extern "C" __global__ void probe(i64 choice, const char* in, int* out) {
  const u32 base = __cvta_generic_to_shared(shared), barrier = base + 2048;
  if (choice >= 0) pdl_wait();
  %s
}
"""


def run_probe(monkeypatch, body, choice, source, out):
    """A cluster of two warpgroups, with 2056 bytes of shared memory each."""
    monkeypatch.setattr(jit, "_sources", lambda: {"probe.cu": (PROBE % body).encode()})
    with emulated(H100):
        (kernel,) = jit.load([jit.Variant("probe", (), 128, 2056, cluster=2)], 0)
        kernel.launch(1, choice, source, out)


FAULTS = {
    "if (threadIdx.x < 32) sync_barrier<1, 64>();": r"deadlock.*\n.*threads 0 to 31: bar\.sync",
    "while (load_fresh(in) == 0) continue;": "neither ends nor waits",
    "shared[2056] = 0;": "a store at shared byte 2056 is outside",
    "out[4] = 0;": "a store at .* is outside every tensor",
    "cp_async(base, in + 32);": "cp.async at .* is outside every tensor",
    "cp_async(base + 8, in);": "misaligned",
    "*out = load_shared<4>(base + 8).at[0];": "misaligned",
    "*out = *in_cta(shared, 0);": "a CTA that has exited",
    "arrive(barrier);": "not initialized",
    "threadIdx.x % 2 ? __syncwarp() : commit_wgmma();": "other lanes are at",
}
CHOICES = "".join(f"if (choice == {index}) {{ {line} }}\n" for index, line in enumerate(FAULTS))


@pytest.mark.parametrize(("choice", "message"), [*enumerate(FAULTS.values()), (-1, "pdl_wait")])
def test_a_fault_fails_with_a_message(monkeypatch, choice, message):
    with pytest.raises(KernelFault, match=message):
        run_probe(monkeypatch, CHOICES + "*out = 1;", choice, torch.zeros(8), torch.zeros(4))


def test_a_copy_lands_only_when_it_is_waited_for(monkeypatch):
    body = """
      if (threadIdx.x) return;
      const auto first_word = [&] { return load_shared<1>(base).at[0]; };
      out[0] = first_word();
      *reinterpret_cast<int*>(shared) = 0;
      cp_async(base, in), cp_async_commit(), cp_async_wait<1>();
      out[1] = first_word();
      cp_async_wait<0>();
      out[2] = first_word();
    """
    out = torch.zeros(3)
    run_probe(monkeypatch, body, 0, torch.ones(4), out)
    assert out.nan_to_num(-1).tolist() == [-1, -1, 1]


@pytest.mark.parametrize("on_wgmma", [False, True])
def test_products_of_8_bit_integers(monkeypatch, on_wgmma):
    """a[64 x 32] * b[16 x 32]^T, indexed by element as the PTX ISA draws the fragments."""
    body = """
      const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, row = threadIdx.x / 32 * 16 + g;
      const auto word = [&](u32 r, u32 k) { return *(const u32*)(in + r * 32 + k); };
      const Words<4> a = {word(row, 4 * t), word(row + 8, 4 * t),
                          word(row, 4 * t + 16), word(row + 8, 4 * t + 16)};
      int acc[2][4] = {};
      if (choice) {
        const u32 n = threadIdx.x / 8, k = threadIdx.x % 8 * 4;
        *(u32*)(shared + n * 128 + (k ^ n % 8 * 16)) = word(64 + n, k);
        __syncthreads();
        wgmma<kSigned8>(acc, a, matrix_descriptor(base)), commit_wgmma(), wait_for_wgmma<0>();
      } else {
        mma<kSigned8>(acc[0], a, word(64 + g, 4 * t), word(64 + g, 4 * t + 16));
        mma<kSigned8>(acc[1], a, word(72 + g, 4 * t), word(72 + g, 4 * t + 16));
      }
      for (u32 i = 0; i < 8; ++i) {
        out[(row + i % 4 / 2 * 8) * 16 + i / 4 * 8 + 2 * t + i % 2] = acc[i / 4][i % 4];
      }
    """
    both, out = (randn(80, 32) * 64).clamp(-128, 127).char(), torch.zeros(64, 16).int()
    run_probe(monkeypatch, body, int(on_wgmma), both, out)
    assert torch.equal(out, both[:64].int() @ both[64:].int().T)
