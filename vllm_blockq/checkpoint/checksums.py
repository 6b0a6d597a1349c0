"""The checksum of each tensor.

They are stored as one more tensor, since transformers downloads no other file beside the config.
"""

import json
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from xxhash import xxh3_64

CHECKSUMS = "blockq_checksums"
PIECE_BYTES = 1 << 20
EMPTY_BYTES = 1  # two braces, less the comma that each entry counts


def checksum(tensor: Tensor) -> str:
    """Hash the hashes of a tensor's pieces, so that threads can share the work."""
    return joined(tensor, map(digest, pieces_of(tensor)))


def pieces_of(tensor: Tensor) -> list[memoryview]:
    data = _bytes_of(tensor)
    return [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]


def digest(piece: memoryview) -> bytes:
    (state := xxh3_64()).update(piece)  # the one call that releases the GIL in xxhash 3
    return state.digest()


def joined(tensor: Tensor, digests: Iterable[bytes]) -> str:
    header = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return xxh3_64(b"".join([header.encode(), *digests])).hexdigest()


def encode(checksums: Mapping[str, str]) -> Tensor:
    text = json.dumps(checksums, separators=(",", ":"), sort_keys=True)
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def entry_bytes(tensor: str) -> int:
    """Count what a tensor adds to `encode`'s result."""
    return len(f'{json.dumps(tensor)}:"{xxh3_64().hexdigest()}",')


def decode(tensor: Tensor) -> dict[str, str] | None:
    """Invert `encode`, or give None if the bytes are not what it gives."""
    try:
        checksums = json.loads(bytes(_bytes_of(tensor)))
    except (ValueError, RecursionError):
        return None
    return checksums if isinstance(checksums, dict) else None


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")
