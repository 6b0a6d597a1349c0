"""The shapes, the clock and the tables that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from cuda.bindings import driver

from blockq_kernels import PackedMatrix, e2m1, pack
from blockq_kernels.format import WIDTHS, Format
from blockq_kernels.layout import Layout
from blockq_kernels.quantizers.matrix import quantize_to

# (N, K) of layers of Llama 3.2 1B and Llama 3.1 8B.
SHAPES = {
    "1b.qkv": (3072, 2048),
    "1b.down": (2048, 8192),
    "1b.head": (128256, 2048),
    "8b.qkv": (6144, 4096),
    "8b.o": (4096, 4096),
    "8b.gate_up": (28672, 4096),
    "8b.down": (4096, 14336),
}
_PAST_L2_BYTES = 256 << 20
CODES = (*map(str, WIDTHS), *e2m1.BLOCK_SIZES)
_MANY_TOKENS = 1024  # from here on, arithmetic sets the time and the cache does not matter


def format_of(codes: str, block_size: int, symmetric: bool) -> Format:
    """`codes` is a width, or a kind of FP4, which has its own blocks."""
    return Format(int(codes), block_size, symmetric) if codes.isdigit() else Format.fp4(codes)


def copies_past_l2(matrix_bytes: int) -> int:
    """How many matrices to cycle through, so that none is still cached when its turn returns."""
    return _PAST_L2_BYTES // matrix_bytes + 2


def packed_copies(layout: Layout) -> list[PackedMatrix]:
    weight = (
        torch.randn(layout.rows, layout.columns, dtype=layout.scale_dtype, device="cuda") * 0.02
    )
    matrix = quantize_to(weight, replace(layout.format, reordered=False))
    order = torch.randperm(layout.columns, device="cuda").int() if layout.format.reordered else None
    packed = pack(replace(matrix, column_order=order), activation_bits=layout.activation_bits)
    count = copies_past_l2(packed.data.nbytes)
    return [PackedMatrix(packed.data.clone(), layout) for _ in range(count)]


def microseconds(calls: Sequence[Callable[[], object]], replays: int = 15) -> float:
    """The time of one call: the median over replays of a CUDA graph that makes them all."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # the GPU is still busy with this one when the timed one is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1000 / len(calls)


def layer_microseconds(calls: Sequence[Callable[[], object]], tokens: int) -> float:
    """The same for a linear layer, whose calls each have their own copy of the weights."""
    if tokens >= 128:
        time.sleep(0.03)  # so that no method inherits the last one's heat
    return microseconds(calls) if tokens < _MANY_TOKENS else microseconds(calls[:8], replays=5)


def setup_line() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def peak_terabytes_a_second() -> float:
    """What the memory's clock and width allow."""
    device, kinds = torch.cuda.current_device(), driver.CUdevice_attribute
    kilohertz, bits = (
        driver.cuDeviceGetAttribute(kind, device)[1]
        for kind in (
            kinds.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            kinds.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        )
    )
    return 2 * kilohertz * bits / 8 / 1e9


def weight_megabytes(shape: str, bits: int, block_size: int) -> float:
    """Of a symmetric matrix."""
    rows, columns = SHAPES[shape]
    return rows * columns * (bits + 16 / block_size) / 8e6


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def print_header(*cells: object) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
