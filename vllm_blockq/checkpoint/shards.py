"""Reading tensors from safetensors files, with several threads, and keeping no file open."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vllm_blockq.checkpoint import checksums
from vllm_blockq.checkpoint.checksums import PIECE_BYTES

_THREADS = min(16, os.cpu_count() or 1)

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class Header(NamedTuple):
    """What is known of a tensor before it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class Damaged(ValueError):
    """A file does not hold what was written to it. The message is whole: add no other cause."""


class Extent(NamedTuple):
    """Where a tensor's bytes lie."""

    path: Path
    stamp: tuple[int, int]  # the file's size and time when its header was read
    offset: int
    header: Header

    def part(self, index: tuple[int | slice, ...]) -> "Extent":
        view = torch.empty(self.header.shape, dtype=self.header.dtype, device="meta")[index]
        assert view.is_contiguous()
        offset = self.offset + int(view.storage_offset()) * view.itemsize
        return self._replace(offset=offset, header=Header(tuple(view.shape), view.dtype))


def header_of(tensor: str, shape: Sequence[int], dtype: str) -> Header:
    if dtype not in _DTYPES:
        raise ValueError(f"{tensor} has the type {dtype}, which blockq lacks.")
    return Header(tuple(shape), _DTYPES[dtype])


def data_in(path: Path) -> tuple[tuple[int, int], int]:
    """Give a file's stamp, and where its first tensor starts."""
    with path.open("rb") as file:
        return _stamp(file.fileno()), 8 + int.from_bytes(file.read(8), "little")


def extents_in(path: Path) -> dict[str, Extent]:
    # This goes first, as safetensors calls any file that it cannot open missing.
    stamp, offset = data_in(path)
    try:
        opened = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise Damaged(f"{path} is truncated or is not safetensors: {error}.") from None
    extents = {}
    for name in opened.offset_keys():  # which safetensors has checked to leave no gap
        entry = opened.get_slice(name)
        header = header_of(name, entry.get_shape(), entry.get_dtype())
        extents[name] = Extent(path, stamp, offset, header)
        offset += header.nbytes
    return extents


class ShardReader:
    """Hashes each piece while it is in the CPU's cache. A pass after safetensors' own read would
    add a quarter to the time of a load."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS)

    def read(self, extents: Sequence[Extent], hashes: bool) -> list[tuple[Tensor, str]]:
        """Read each tensor, with its checksum if `hashes`."""
        tensors = [torch.empty(e.header.shape, dtype=e.header.dtype, device="cpu") for e in extents]
        pieces = [checksums.pieces_of(tensor) for tensor in tensors]
        step = max(sum(map(len, pieces)) // _THREADS, 1)
        runs = [
            [
                self._pool.submit(_read_run, extent, first, own[first : first + step], hashes)
                for first in range(0, len(own), step)
            ]
            for extent, own in zip(extents, pieces, strict=True)
        ]
        return [
            (tensor, checksums.joined(tensor, [run.result() for run in own]))
            for tensor, own in zip(tensors, runs, strict=True)
        ]


def read_runs(extent: Extent, starts: Sequence[int], length: int) -> Tensor:
    """Read `length` values from each of `starts` in the flattened tensor, and join them."""
    dtype = extent.header.dtype
    size, places = length * dtype.itemsize, (extent.offset + s * dtype.itemsize for s in starts)
    with extent.path.open("rb", buffering=0) as file:
        data = bytearray().join(os.pread(file.fileno(), size, place) for place in places)
        _require_unchanged(extent, file.fileno(), size * len(starts) - len(data))
    return torch.frombuffer(data, dtype=dtype)


def _read_run(extent: Extent, first: int, pieces: list[memoryview], hashes: bool) -> bytes:
    """Fill a tensor's pieces from number `first` on, and return their digests."""
    digests, unread = b"", 0
    with extent.path.open("rb") as file:
        file.seek(extent.offset + first * PIECE_BYTES)
        for piece in pieces:
            unread += len(piece) - file.readinto(piece)
            digests += checksums.digest(piece) if hashes else b""
        _require_unchanged(extent, file.fileno(), unread)
    return digests


def _require_unchanged(extent: Extent, descriptor: int, unread: int) -> None:
    if unread or _stamp(descriptor) != extent.stamp:
        raise Damaged(f"{extent.path} was cut short or changed while blockq read it.")


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns
