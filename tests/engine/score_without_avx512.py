"""score.py on a CPU for which vLLM has no 4-bit GEMM. Only that product is done in PyTorch.

The config, the loader and the function that decodes the codes are still vLLM's.
"""

import sys

import score
from vllm import _custom_ops
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import _unpack_and_dequant_int4_gptq


def gemm(input, q_weight, scales, zeros, bias, **_):
    zeros = None if zeros is None else zeros[None]
    (weight,) = _unpack_and_dequant_int4_gptq(
        q_weight[None], scales[None], zeros, False, input.dtype
    )
    product = input.float() @ weight.float()
    return (product if bias is None else product + bias).to(input.dtype)


def keep_the_layout(_, layer):
    layer.isa_hint = None


if __name__ == "__main__":
    CPUWNA16LinearKernel._process_gptq_weights_w4a16 = keep_the_layout
    _custom_ops.cpu_gemm_wna16 = gemm
    score.main(*sys.argv[1:])
