"""A `Format`, and a matrix in one: the bytes of ONNX Runtime's MatMulNBits."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace

import torch
from torch import Tensor

from blockq_kernels import e2m1, subnormal
from blockq_kernels.bitstream import join_bytes, split_bytes

WIDTHS = (2, 3, 4, 5, 6, 8)
KINDS = ("int", *e2m1.SCALE_TYPES)
BLOCK_SIZES = (16, 32, 64, 128, 256)
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_RANK = 32


@dataclass(frozen=True)
class Format:
    """How a matrix is quantized, whatever its shape and the type of its scales."""

    bits: int
    block_size: int
    symmetric: bool
    rank: int = 0  # of the low-rank correction; 0 is none
    reordered: bool = False  # whether it has a column order, which is an act-order permutation
    kind: str = "int"  # of its codes

    def __post_init__(self) -> None:
        for name, choices in (("bits", WIDTHS), ("block_size", BLOCK_SIZES)):
            if not isinstance(value := getattr(self, name), int) or value not in choices:
                raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
        check_type("symmetric", self.symmetric, bool)
        if type(self.rank) is not int or not 0 <= self.rank <= MAX_RANK:
            raise ValueError(f"rank must be from 0 to {MAX_RANK}, got {self.rank!r}")
        if self.rank and self.reordered:
            raise ValueError("a matrix cannot have both a correction and a column_order")
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {list(KINDS)}, got {self.kind!r}")
        is_plain = self.symmetric and not (self.rank or self.reordered)
        if self.is_fp4 and not (self.bits == 4 and self.block_size <= 32 and is_plain):
            raise ValueError(
                f"{self.kind} has 4 bits in blocks of 16 or 32, and no zero points, correction or "
                "column_order"
            )

    @staticmethod
    def fp4(kind: str) -> "Format":
        return Format(4, e2m1.BLOCK_SIZES[kind], True, kind=kind)

    @property
    def is_fp4(self) -> bool:
        return self.kind != "int"

    @property
    def zero_code(self) -> int:
        """The code that stands for zero, where there are no zero points."""
        return 0 if self.is_fp4 else middle_code(self.bits)

    def __str__(self) -> str:
        if self.is_fp4:
            return f"{self.kind.upper()} in blocks of {self.block_size}"
        kind = "symmetric" if self.symmetric else "with zero points"
        correction = f", with a correction of rank {self.rank}" if self.rank else ""
        return f"{self.bits} bits in blocks of {self.block_size}, {kind}{correction}"


@dataclass(frozen=True, eq=False)
class Correction:
    """`left @ right + mean`, which is added to the weights. All have the scales' type."""

    left: Tensor  # [N, rank]
    right: Tensor  # [rank, K]
    mean: Tensor  # [K]

    @property
    def rank(self) -> int:
        return self.right.shape[0]


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """An [N, K] matrix whose weights are `(code - zero_point) * scale`.

    Each row is cut into `blocks = ceil(K / block_size)` blocks, and the last is stored whole.
    Codes and zero points lie end to end, low bits first, and each row starts on a new byte.

    In FP4 (`e2m1.py`) a weight is `value(code) * scale`, times its row's global scale in NVFP4.
    The scales have the type of the weights here too, and only values that their 8 bits can hold.
    """

    codes: Tensor  # uint8 [N, blocks, block_size * bits / 8]
    scales: Tensor  # float [N, blocks]
    zero_points: Tensor | None = None  # uint8 [N, ceil(blocks * bits / 8)]; None is symmetric
    _: KW_ONLY
    columns: int
    bits: int = 4
    block_size: int = 32
    correction: Correction | None = None
    column_order: Tensor | None = None  # int32 [K]; stored column j is column `column_order[j]`
    kind: str = "int"
    global_scales: Tensor | None = None  # float32 [N], in NVFP4 alone
    format: Format = field(init=False, repr=False)

    def __post_init__(self) -> None:
        rank = 0 if self.correction is None else _checked_rank(self.correction)
        symmetric, reordered = self.zero_points is None, self.column_order is not None
        format = Format(self.bits, self.block_size, symmetric, rank, reordered, self.kind)
        object.__setattr__(self, "format", format)
        check_type("codes", self.codes, Tensor)
        if self.codes.dim() != 3 or self.rows < 1 or self.columns < 1:
            raise ValueError(
                "codes must be [rows, blocks, bytes] with at least one row and one column, "
                f"got {list(self.codes.shape)} and columns={self.columns}"
            )
        rows, blocks, device = self.rows, ceil_div(self.columns, self.block_size), self.device
        block_bytes = self.block_size * self.bits // 8
        check_tensor("codes", self.codes, (rows, blocks, block_bytes), (torch.uint8,), device)
        check_tensor("scales", self.scales, (rows, blocks), FLOAT_TYPES, device)
        if self.zero_points is not None:
            shape = (rows, ceil_div(blocks * self.bits, 8))
            check_tensor("zero_points", self.zero_points, shape, (torch.uint8,), device)
        if (self.kind == "nvfp4") != (self.global_scales is not None):
            raise ValueError("global_scales must be given if and only if the kind is nvfp4")
        if self.global_scales is not None:
            check_tensor("global_scales", self.global_scales, (rows,), (torch.float32,), device)
        if correction := self.correction:
            like = (self.scales.dtype,), device
            check_tensor("correction.right", correction.right, (rank, self.columns), *like)
            check_tensor("correction.left", correction.left, (rows, rank), *like)
            check_tensor("correction.mean", correction.mean, (self.columns,), *like)
        if (order := self.column_order) is not None:
            check_tensor("column_order", order, (self.columns,), (torch.int32,), device)
            if (order.sort().values != torch.arange(self.columns, device=device)).any():
                raise ValueError(f"column_order must name each of the {self.columns} columns once")

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(
        self, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> "QuantizedMatrix":
        """The matrix on `device`, with its scales and correction in `dtype`.

        A block of integers whose scale is too small to survive that is coded afresh.
        """
        correction = self.correction and Correction(
            *(factor.to(device, dtype) for factor in vars(self.correction).values())
        )
        moved = replace(
            self,
            codes=self.codes.to(device),
            scales=self.scales.to(device, dtype),
            zero_points=None if self.zero_points is None else self.zero_points.to(device),
            correction=correction,
            column_order=None if self.column_order is None else self.column_order.to(device),
            global_scales=None if self.global_scales is None else self.global_scales.to(device),
        )
        is_exact = moved.scales.dtype in (self.scales.dtype, torch.float32)
        if is_exact or self.format.is_fp4 or moved.scales.is_meta:
            return moved
        return _with_tiny_blocks_recoded(moved, self.scales)

    def fields(self, rows: slice | Tensor) -> "Fields":
        scales = self.scales[rows]
        if self.zero_points is None:
            zeros = torch.full_like(scales, self.format.zero_code, dtype=torch.uint8)
        else:
            zeros = split_bytes(self.zero_points[rows], self.bits)[:, : scales.shape[1]]
        global_scales = None if self.global_scales is None else self.global_scales[rows]
        return Fields(split_bytes(self.codes[rows], self.bits), scales, zeros, global_scales)


@dataclass(frozen=True)
class Fields:
    """Some rows of a matrix, spread out to one element for each number."""

    codes: Tensor  # uint8 [rows, blocks, block_size]
    scales: Tensor  # float [rows, blocks]
    zeros: Tensor  # uint8 [rows, blocks]; the format's `zero_code` if symmetric
    global_scales: Tensor | None = None  # float32 [rows]

    def steps(self, format: Format) -> Tensor:
        """What the scales multiply, in float32."""
        if format.is_fp4:
            return e2m1.values_of(self.codes)
        return self.codes.float().sub_(self.zeros[..., None].float())

    def whole_scales(self) -> Tensor:
        """In float32. NVFP4's tools round the product of its two scales before a code meets it."""
        scales = self.scales.float()
        return scales if self.global_scales is None else scales * self.global_scales[:, None]


def from_fields(chunks: Iterator[Fields], columns: int, format: Format) -> QuantizedMatrix:
    """Stack chunks of rows, compacting each in turn. The caller adds any correction or order."""
    bits = format.bits
    parts = [
        replace(f, codes=join_bytes(f.codes, bits), zeros=join_bytes(f.zeros, bits)) for f in chunks
    ]
    global_scales = [part.global_scales for part in parts if part.global_scales is not None]
    return QuantizedMatrix(
        torch.cat([part.codes for part in parts]),
        torch.cat([part.scales for part in parts]),
        None if format.symmetric else torch.cat([part.zeros for part in parts]),
        columns=columns,
        bits=bits,
        block_size=format.block_size,
        kind=format.kind,
        global_scales=torch.cat(global_scales) if global_scales else None,
    )


def _checked_rank(correction: Correction) -> int:
    check_type("correction", correction, Correction)
    check_type("correction.right", correction.right, Tensor)
    if correction.right.dim() != 2 or not 1 <= correction.rank <= MAX_RANK:
        raise ValueError(
            f"correction.right must be a matrix of 1 to {MAX_RANK} rows, "
            f"got {list(correction.right.shape)}"
        )
    return correction.rank


def _with_tiny_blocks_recoded(cast: QuantizedMatrix, exact_scales: Tensor) -> QuantizedMatrix:
    least = subnormal.least_precise_scale(cast.scales.dtype)
    if not cast.scales.abs().amin() < least:
        return cast
    exact_scales = exact_scales.to(cast.device)
    tiny = (exact_scales.abs() < least) & (cast.scales != exact_scales)
    touched = tiny.any(1).nonzero()[:, 0]
    if len(touched) == 0:
        return cast

    codes, scales = cast.codes.clone(), cast.scales.clone()
    zero_points = None if cast.zero_points is None else cast.zero_points.clone()
    places = torch.arange(scales.shape[1] * cast.block_size, device=cast.device)
    is_weight = places.view(-1, cast.block_size) < cast.columns
    for chunk in row_chunks(len(touched), cast.columns, cast.device):
        rows = touched[chunk]
        old, chosen = cast.fields(rows), tiny[rows].nonzero(as_tuple=True)
        steps = (old.codes[chosen].float() - old.zeros[chosen][:, None]) * is_weight[chosen[1]]
        weights = steps * exact_scales[rows][chosen][:, None]
        old.codes[chosen], old.scales[chosen], old.zeros[chosen] = subnormal.recode(
            weights, old.scales[chosen], old.zeros[chosen], cast.bits, zero_points is None
        )
        codes[rows], scales[rows] = join_bytes(old.codes, cast.bits), old.scales
        if zero_points is not None:
            zero_points[rows] = join_bytes(old.zeros, cast.bits)
    return replace(cast, codes=codes, scales=scales, zero_points=zero_points)


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...] | None,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    check_type(name, tensor, Tensor)
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor, got {tensor.layout}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} with the weights, got {tensor.device}")


def middle_code(bits: int) -> int:
    """The zero point of a symmetric matrix."""
    return 1 << (bits - 1)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def row_chunks(rows: int, columns: int, device: torch.device, multiple: int = 1) -> list[slice]:
    """Runs of rows whose scratch stays in a CPU's cache, or fills a GPU without crowding it."""
    weights = 1 << 19 if device.type == "cpu" else 1 << 23
    step = ceil_div(weights, columns * multiple) * multiple
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
