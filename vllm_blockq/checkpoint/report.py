"""What a checkpoint holds, or would hold: the report of `blockq inspect` and of a dry run."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch

from blockq_kernels.e2m1 import SCALE_TYPES
from blockq_kernels.format import FLOAT_TYPES
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.formats.settings import settings_in
from vllm_blockq.checkpoint.manifest import Manifest
from vllm_blockq.checkpoint.shards import Header

Report = dict[str, Any]
Headers = Mapping[str, Sequence[Header]]  # those of the tensors that store each module or float


def describe(checkpoint: Checkpoint) -> Report:
    modules = {name: checkpoint.headers(name) for name in checkpoint.modules}
    floats = {name: checkpoint.folder.stored_headers(name) for name in checkpoint.floats}
    version = settings_in(checkpoint.folder).get("format_version")
    report = report_of(checkpoint.method, version, checkpoint.manifest, modules, floats)
    for entry in report["modules"]:
        if entry["name"] in checkpoint.of_7_bits:
            entry["bits"] = 7
    return report


def report_of(
    method: str | None, version: int | None, manifest: Manifest, modules: Headers, floats: Headers
) -> Report:
    quantized = [
        {
            "name": name,
            "shape": [module.rows, module.columns],
            **module.entry().model_dump(exclude={"rows", "columns"}),
            "dtype": _spelled(SCALE_TYPES.get(module.format.kind, scales_dtype(modules[name]))),
            **_size(module.rows * module.columns, sum(header.nbytes for header in modules[name])),
        }
        for name, module in manifest.modules.items()
    ]
    others = [
        {
            "name": name,
            "shape": list(header.shape),
            "dtype": _spelled(header.dtype),
            **_size(prod(header.shape), sum(each.nbytes for each in (header, *scales))),
        }
        for name, (header, *scales) in sorted(floats.items())
    ]
    entries = quantized + others
    return {
        "quant_method": method,
        "format_version": version,
        "tied": manifest.tied_table is not None,
        "tied_table": manifest.tied_table,
        "options": manifest.options,
        "origin": manifest.origin.model_dump() if manifest.origin else None,
        "cache_scales": dict(manifest.cache_scales),
        **_size(sum(e["weights"] for e in entries), sum(e["bytes"] for e in entries)),
        "modules": quantized,
        "floats": others,
    }


def scales_dtype(module: Sequence[Header]) -> torch.dtype:
    """Tell it from the first floats among the tensors that store a module of integers."""
    return next((each.dtype for each in module if each.dtype in FLOAT_TYPES), torch.bfloat16)


def _size(weights: int, size: int) -> Report:
    bits = round(8 * size / max(weights, 1), 4)
    return {"weights": weights, "bytes": size, "bits_per_weight": bits}


def _spelled(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
