"""Launch every CUDA kernel on odd shapes, for compute-sanitizer to watch. See CONTRIBUTING.md.

The data is made on the CPU and nothing is compared, so that little else runs on the GPU.
Arguments, such as `3 nvfp4`, run only the cases that each kind of code has.
"""

import sys
from dataclasses import replace
from unittest.mock import patch

import torch

from blockq_kernels import PackedMatrix, embedding, linear, pack
from blockq_kernels.epilogue import GATED_SILU, IDENTITY
from blockq_kernels.ops.add_norm import add_norm
from blockq_kernels.ops.linear import prepare
from blockq_kernels.ops.linear_norm_linear import linear_norm_linear
from blockq_kernels.ops.moe import moe, prepare_experts
from blockq_kernels.ops.norm_linear import can_take_codes, norm_linear
from support.matrices import RARER_CODES, randn, random_codes, random_matrix
from support.mixtures import random_experts, random_routes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_matrix(matrix, gated=False, token_counts=(1, 9, 17, 33, 90, 129, 300, 1100), bits=16):
    packed = pack(matrix, activation_bits=bits)
    weight, w = PackedMatrix(packed.data.to(DEVICE), packed.layout), packed.layout
    prepare(weight, bits)
    embedding(torch.tensor([0, w.rows - 1, 17]).to(DEVICE), weight)
    bias = randn(w.rows, dtype=w.scale_dtype).to(DEVICE)
    for tokens in token_counts:
        x = randn(tokens, w.columns, dtype=w.scale_dtype).to(DEVICE)
        linear(x, weight, bias, activation_bits=bits)
        if gated:
            torch.ops.blockq.linear(x, weight.data, bias, w.key, GATED_SILU.key, bits)
        if can_take_codes(w) and w.columns % 8 == 0:
            norm_linear(x, x, x[0], 0.5, weight.data, bias, w.key, IDENTITY.key)


def run_experts(hidden, width, token_counts=(1, 2, 9, 40, 90, 300, 500, 700, 900, 1700), **format):
    made = random_experts(16, 2, hidden, width, "cpu", bias=True, **format)
    tensors = ("up", "down", "up_bias", "down_bias")
    experts = replace(made, **{name: getattr(made, name).to(DEVICE) for name in tensors})
    prepare_experts(experts)
    for tokens in token_counts:
        x, ids, weights = random_routes(tokens, made)
        ids[0, 0] = -1
        moe(x.to(DEVICE), ids.to(DEVICE), weights.to(DEVICE), experts)


def run_shared_norm(codes):
    first, second = (pack(random_codes(*shape, codes)) for shape in [(2592, 1111), (96, 2592)])
    before, after = ((w.data.to(DEVICE), None, w.layout.key) for w in (first, second))
    for tokens in (1, 7):
        x, residual = (randn(tokens, n, dtype=torch.bfloat16).to(DEVICE) for n in (1111, 2592))
        linear_norm_linear(x, *before, residual, residual[0], 0.5, *after, GATED_SILU.key)


def run_codes(codes):
    run_matrix(random_codes(1001, 1111, codes), token_counts=(1, 17, 300))
    run_matrix(random_codes(6112, 203, codes), gated=True, token_counts=(1, 600))
    run_matrix(random_codes(6112, 203, codes), token_counts=(90, 600), bits=8)
    run_experts(203, 77, (1, 9, 300, 900, 1700), bits=codes)
    run_shared_norm(codes)


def run_usual_cases():
    run_matrix(random_matrix(203, 1111, reordered=True))
    run_matrix(random_matrix(17, 50701, reordered=True), token_counts=(1, 9))
    run_matrix(random_matrix(3001, 1101))
    run_matrix(random_matrix(6112, 203, 8, 16), gated=True)
    run_matrix(random_matrix(12345, 203, 4, 64, True, torch.float16, rank=8))
    run_matrix(random_matrix(1001, 2203, 2, 128, dtype=torch.float16))
    run_matrix(random_matrix(3001, 1101), token_counts=(129, 1100), bits=8)
    run_matrix(random_matrix(6112, 200, 2, 16), gated=True, token_counts=(300, 1100), bits=8)
    run_experts(203, 77, activation_bits=8)
    run_experts(330, 136, bits=2, block_size=16, dtype=torch.float16, weigh_input=True)
    run_experts(1031, 32, bits=8, block_size=16, symmetric=True)
    for shape in [(1, 8), (5, 576), (7, 7176)]:
        x = randn(*shape, dtype=torch.bfloat16).to(DEVICE)
        add_norm(x, x, x[0], 0.5)


@patch("torch.mm")  # on a GPU it only starts cuBLAS, which racecheck cannot follow
def main(_):
    chosen = [int(each) if each.isdigit() else each for each in sys.argv[1:]]
    if not chosen:
        run_usual_cases()
    for codes in chosen or (4, *RARER_CODES):
        run_codes(codes)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    print(f"Every case ran, on the device {DEVICE}.")


if __name__ == "__main__":
    main()
