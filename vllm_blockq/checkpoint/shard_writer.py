"""Safetensors files and their index, written one shard at a time."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vllm_blockq.checkpoint.folder import INDEX, WEIGHTS, write_json

SHARD_BYTES = 500_000_000


class ShardWriter:
    def __init__(self, path: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._path, self._shard_bytes = path, shard_bytes
        self.total_bytes = 0
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, tensors: Mapping[str, Tensor], *, may_start_shard: bool = True) -> None:
        """Add tensors that must share a file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if may_start_shard and self._pending and self._pending_bytes + size > self._shard_bytes:
            self._flush()
        self._pending |= {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        self._pending_bytes += size
        self.total_bytes += size

    def finish(self) -> None:
        """Write the last shard, and give all their names."""
        self._flush()
        count = len(self._shards)
        files: dict[str, str] = {}
        # safetensors lets only the owner read, so a file of the usual kind shows the mode.
        (index := self._path / INDEX).touch()
        for number, tensors in enumerate(self._shards, start=1):
            file = WEIGHTS if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            shutil.copymode(index, self._part(number).rename(self._path / file))
            files |= dict.fromkeys(tensors, file)
        if count > 1:
            write_json(index, {"metadata": {"total_size": self.total_bytes}, "weight_map": files})
        else:
            index.unlink()

    def _flush(self) -> None:
        self._shards.append(list(self._pending))
        try:
            save_file(self._pending, self._part(len(self._shards)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"The weights could not be written: {error}") from None
        self._pending, self._pending_bytes = {}, 0

    def _part(self, number: int) -> Path:
        """Name a shard for now: its final name waits for the count of shards."""
        return self._path / f"{number}.part"
