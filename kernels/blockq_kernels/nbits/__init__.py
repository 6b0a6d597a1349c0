"""ONNX Runtime's two operators, on its bytes as they are stored. Nothing is packed first."""

from blockq_kernels.nbits.gather import gather_block_quantized
from blockq_kernels.nbits.matmul import matmul_nbits

__all__ = ["gather_block_quantized", "matmul_nbits"]
