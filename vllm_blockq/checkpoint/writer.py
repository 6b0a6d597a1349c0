"""The weights and the config of a blockq checkpoint, written one shard at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from vllm_blockq.checkpoint.checksums import CHECKSUMS, checksum, encode
from vllm_blockq.checkpoint.folder import CONFIG, write_json
from vllm_blockq.checkpoint.formats.blockq import PLACEHOLDER, to_tensors
from vllm_blockq.checkpoint.manifest import Manifest, MatrixHeader
from vllm_blockq.checkpoint.origin import Origin
from vllm_blockq.checkpoint.shard_writer import SHARD_BYTES, ShardWriter

# transformers would skip a quantization that it does not know. This names no file, so it stops.
_NEEDS_BLOCKQ = {
    "transformers_weights": "this is a blockq checkpoint, so run `import vllm_blockq.hf` first"
}


class Writer:
    """A module's tensors always share a file. Nothing opens the folder before `finish`."""

    def __init__(self, path: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._path = path
        self._shards = ShardWriter(path, shard_bytes)
        self.modules: dict[str, MatrixHeader] = {}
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
            empty = torch.empty(PLACEHOLDER.shape, dtype=PLACEHOLDER.dtype)
            self._shards.add({name: empty}, may_start_shard=False)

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
        self._shards.add({CHECKSUMS: encode(self._checksums)}, may_start_shard=False)
        self._shards.finish()
        own = (p.relative_to(self._path).as_posix() for p in self._path.rglob("*") if p.is_file())
        manifest = Manifest(
            self.modules,
            tied_table,
            options,
            tuple(sorted(own)),
            origin=origin,
            cache_scales=cache_scales or {},
        )
        settings = {"quantization_config": manifest.to_config()}
        write_json(self._path / CONFIG, {**config, **_NEEDS_BLOCKQ, **settings})

    def _add(self, tensors: Mapping[str, Tensor]) -> None:
        stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        self._checksums |= {name: checksum(tensor) for name, tensor in stored.items()}
        self._shards.add(stored)
