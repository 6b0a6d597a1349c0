"""Time the raw-byte operators: the gather beside a device copy, the product beside torch's."""

import argparse
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.common.harness import SHAPES, copies_past_l2, microseconds, print_header, print_row
from blockq_kernels import gather_block_quantized, matmul_nbits
from blockq_kernels.ort.checks import WIDTHS

TABLE_ROWS, PICKED_ROWS, WIDTH = 262144, 65536, 4096


def random_table(
    rows: int, columns: int, bits: int, block_size: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales and zero points."""
    random_bytes = partial(torch.randint, 256, dtype=torch.uint8, device="cuda")
    blocks = columns // block_size
    scales = torch.randn(rows, blocks, dtype=dtype, device="cuda") / 2**bits
    codes = random_bytes((rows, blocks, block_size * bits // 8))
    return codes, scales, random_bytes((rows, blocks * bits // 8))


def copy_rate(dtype: torch.dtype) -> float:
    """GB/s, read plus written, of a copy as large as the gather's output."""
    source = torch.randn(PICKED_ROWS, WIDTH, dtype=dtype, device="cuda")
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / microseconds([copy] * 2) / 1000


def time_gather(bits: int, block_size: int, dtype: torch.dtype) -> tuple[float, float]:
    """Microseconds, and GB/s read plus written."""
    codes, scales, zeros = random_table(TABLE_ROWS, WIDTH, bits, block_size, dtype)
    ids = torch.randperm(TABLE_ROWS, device="cuda")[:PICKED_ROWS]  # no repeat finds its row in L2
    arguments = (codes.flatten(1), ids, scales, zeros)
    time = microseconds(
        [partial(gather_block_quantized, *arguments, bits=bits, block_size=block_size)] * 2
    )
    row_bytes = codes[0].nbytes + scales[0].nbytes + zeros[0].nbytes + WIDTH * dtype.itemsize
    return time, (ids.nbytes + PICKED_ROWS * row_bytes) / time / 1000


def print_products(block_size: int, dtype: torch.dtype) -> None:
    rows, columns = SHAPES["8b.o"]
    sizes = {"K": columns, "N": rows, "block_size": block_size}
    tables = [
        random_table(rows, columns, 4, block_size, dtype)
        for _ in range(copies_past_l2(rows * columns // 2))
    ]
    floats = torch.randn(copies_past_l2(rows * columns * 2), rows, columns, device="cuda").to(dtype)
    print_header("Tokens", "matmul_nbits, 4 bits (us)", "torch, unquantized (us)")
    for tokens in (1, 16, 128, 1024):
        a = torch.randn(tokens, columns, dtype=dtype, device="cuda")
        ours = microseconds([partial(matmul_nbits, a, *table, **sizes) for table in tables], 5)
        theirs = microseconds([partial(F.linear, a, weight) for weight in floats], 5)
        print_row(tokens, f"{ours:.1f}", f"{theirs:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)

    copy = copy_rate(dtype)
    print(f"{torch.cuda.get_device_name()}: a device copy moves {copy:.0f} GB/s.\n")
    print_header("Bits", "Gather (us)", "GB/s", "Share of the copy")
    for bits in WIDTHS:
        time, rate = time_gather(bits, options.block_size, dtype)
        print_row(bits, f"{time:.0f}", f"{rate:.0f}", f"{rate / copy:.0%}")
    print()
    print_products(options.block_size, dtype)


if __name__ == "__main__":
    main()
