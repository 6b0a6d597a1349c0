"""Plain safetensors files and their index, written one shard at a time."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vllm_blockq.checkpoint.folder import CONFIG, INDEX, WEIGHTS
from vllm_blockq.checkpoint.writer import SHARD_BYTES
from vllm_blockq.export.target import write_json


def write_shards(folder: Path, modules: Iterable[Mapping[str, Tensor]]) -> int:
    """Store each module's tensors in one file, beside config.json, and count all their bytes."""
    parts, total = {}, 0
    for number, shard in enumerate(_shards(modules), start=1):
        try:
            save_file(shard, folder / f"{number}.part", metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"The weights could not be written: {error}") from None
        parts[number] = list(shard)
        total += sum(tensor.nbytes for tensor in shard.values())
    files: dict[str, str] = {}
    for number, tensors in parts.items():
        file = WEIGHTS if len(parts) == 1 else f"model-{number:05}-of-{len(parts):05}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        shutil.copymode(folder / CONFIG, folder / file)  # safetensors lets only the owner read
        files |= dict.fromkeys(tensors, file)
    if len(parts) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})
    return total


def _shards(modules: Iterable[Mapping[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yield one dictionary again and again, so that a shard is freed once it has been written."""
    shard: dict[str, Tensor] = {}
    size = 0
    for tensors in modules:
        added = sum(tensor.nbytes for tensor in tensors.values())
        if shard and size + added > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard |= {name: tensor.contiguous() for name, tensor in tensors.items()}
        size += added
    yield shard
