"""The weights and the config of a blockq checkpoint, written one shard at a time."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from vllm_blockq.checkpoint.checksums import CHECKSUMS, checksum, encode
from vllm_blockq.checkpoint.folder import CONFIG, INDEX, WEIGHTS
from vllm_blockq.checkpoint.formats.blockq import PLACEHOLDER, to_tensors
from vllm_blockq.checkpoint.manifest import Manifest, MatrixHeader
from vllm_blockq.checkpoint.origin import Origin

SHARD_BYTES = 500_000_000
# transformers would skip a quantization that it does not know. This names no file, so it stops.
_NEEDS_BLOCKQ = {
    "transformers_weights": "this is a blockq checkpoint, so run `import vllm_blockq.hf` first"
}


class Writer:
    """A module's tensors always share a file. Nothing opens the folder before `finish`."""

    def __init__(self, path: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._path = path
        self._shard_bytes = shard_bytes
        self.modules: dict[str, MatrixHeader] = {}
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._total_bytes = 0
        self._shards: list[list[str]] = []
        self._checksums: dict[str, str] = {}
        self._placeholders: set[str] = set()

    def add_matrix(self, name: str, matrix: QuantizedMatrix) -> None:
        self.modules[name] = MatrixHeader(matrix.rows, matrix.columns, matrix.format)
        self._add({f"{name}.{suffix}": tensor for suffix, tensor in to_tensors(matrix).items()})
        self.add_placeholder(f"{name}.weight")

    def add_placeholder(self, name: str) -> None:
        """Mark a tensor of the float model that is stored under other names."""
        if name not in self._placeholders:
            self._placeholders.add(name)
            self._pending[name] = torch.empty(PLACEHOLDER.shape, dtype=PLACEHOLDER.dtype)

    def add_float(self, name: str, tensor: Tensor) -> None:
        self._add({name: tensor})

    def finish(
        self,
        config: Mapping[str, Any],
        tied_table: str | None,
        options: Mapping[str, Any],
        origin: Origin | None = None,
        cache_scales: Mapping[str, float] | None = None,
    ) -> None:
        """Write the last shard and the config, which lists all that is in the folder by now."""
        self._pending[CHECKSUMS] = encode(self._checksums)
        self._total_bytes += self._pending[CHECKSUMS].nbytes
        self._flush()
        count = len(self._shards)
        files: dict[str, str] = {}
        for number, tensors in enumerate(self._shards, start=1):
            file = WEIGHTS if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            self._part(number).rename(self._path / file)
            files |= dict.fromkeys(tensors, file)
        if count > 1:
            self._dump(INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": files})
        own = (p.relative_to(self._path).as_posix() for p in self._path.rglob("*") if p.is_file())
        manifest = Manifest(
            self.modules,
            tied_table,
            options,
            tuple(sorted(own)),
            origin=origin,
            cache_scales=cache_scales or {},
        )
        self._dump(CONFIG, {**config, **_NEEDS_BLOCKQ, "quantization_config": manifest.to_config()})
        for file in set(files.values()):  # safetensors lets only the owner read
            shutil.copymode(self._path / CONFIG, self._path / file)

    def _add(self, tensors: Mapping[str, Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > self._shard_bytes:
            self._flush()
        for name, tensor in tensors.items():
            self._pending[name] = tensor.cpu().contiguous()
            self._checksums[name] = checksum(self._pending[name])
        self._pending_bytes += size
        self._total_bytes += size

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

    def _dump(self, file: str, value: Mapping[str, Any]) -> None:
        (self._path / file).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
