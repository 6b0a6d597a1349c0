"""One 4-bit table as both the embedding and the head, with ONNX Runtime's two operators.

python examples/shared_table.py
"""

import torch

from blockq_kernels import gather_block_quantized, matmul_nbits, quantize

VOCABULARY, HIDDEN, BLOCK_SIZE = 4096, 256, 32


def main(device: str) -> None:
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(VOCABULARY, HIDDEN, generator=generator).to(device, torch.float16)
    table = quantize(weight, bits=4, block_size=BLOCK_SIZE)
    codes, scales, zero_points = table.codes, table.scales, table.zero_points

    # The lookup wants a row's bytes on one axis, the product wants them by block: one view apart.
    ids = torch.tensor([7, 42, 4095], device=device)
    hidden = gather_block_quantized(
        codes.flatten(1), ids, scales, zero_points, bits=4, block_size=BLOCK_SIZE
    )
    logits = matmul_nbits(
        hidden, codes, scales, zero_points, K=HIDDEN, N=VOCABULARY, bits=4, block_size=BLOCK_SIZE
    )

    # A random row is far more like itself than like any other.
    print(f"Tokens {ids.tolist()} came back as {logits.argmax(-1).tolist()} on {device}.")
    stored = sum(tensor.nbytes for tensor in (codes, scales, zero_points))
    print(f"The table takes {stored:,} bytes, against {weight.nbytes:,} in float16.")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
