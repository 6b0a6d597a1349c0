"""What a conversion would store under a plan, told by the source's headers alone."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch

from blockq_kernels.format import Format
from vllm_blockq.checkpoint import checksums
from vllm_blockq.checkpoint.formats.blockq import headers_of
from vllm_blockq.checkpoint.manifest import FORMAT_VERSION, METHOD, Manifest, MatrixHeader
from vllm_blockq.checkpoint.report import Report, report_of
from vllm_blockq.checkpoint.shards import Header
from vllm_blockq.convert.checkpoint_source import CheckpointSource
from vllm_blockq.plan import Plan

Module = tuple[str, MatrixHeader, torch.dtype]  # with the type of its scales


class Forecast:
    def __init__(self, source: CheckpointSource) -> None:
        self._source, self._headers = source, dict(source.headers())
        self._shapes: dict[str, dict[str, tuple[int, ...]]] = {}  # of each tensor's matrices

    def report(self, formats: Plan, options: Mapping[str, Any]) -> Report:
        """Give what `blockq inspect` would, but for the origin."""
        modules, floats = self._stored(formats)
        manifest = Manifest(
            {name: module for name, module, _ in modules},
            self._source.tied_table,
            options,
            cache_scales=self._source.cache_scales,
        )
        tensors = {
            name: list(headers_of(module, dtype).values()) for name, module, dtype in modules
        }
        others = {name: [header] for name, header in floats.items()}
        return report_of(METHOD, FORMAT_VERSION, manifest, tensors, others)

    def total_bytes(self, formats: Plan) -> int:
        """Count all tensors' bytes, the checksums' included."""
        modules, floats = self._stored(formats)
        of_floats = sum(_bytes(name, header.nbytes) for name, header in floats.items())
        return checksums.EMPTY_BYTES + sum(map(_module_bytes, modules)) + of_floats

    def bytes_of(self, tensor: str, format: Format) -> int:
        """Give one of the source's `weights` its share of that total."""
        return sum(map(_module_bytes, self.modules_of(tensor, format)))

    def modules_of(self, tensor: str, format: Format) -> Iterator[Module]:
        header = self._headers[tensor]
        assert isinstance(header, Header)
        if tensor not in self._shapes:
            matrices = self._source.weights[tensor].matrices(
                torch.empty(header.shape, device="meta")
            )
            self._shapes[tensor] = {name: tuple(each.shape) for name, each in matrices.items()}
        for name, (rows, columns) in self._shapes[tensor].items():
            yield name, MatrixHeader(rows, columns, format), header.dtype

    def _stored(self, formats: Plan) -> tuple[list[Module], dict[str, Header]]:
        modules, floats = list[Module](), {}
        for tensor, header in self._headers.items():
            weight = self._source.weights.get(tensor)
            if not isinstance(header, Header):
                modules.append((tensor.removesuffix(".weight"), *header))
            elif weight and (format := formats[weight.name]):
                modules += self.modules_of(tensor, format)
            else:
                floats[tensor] = header
        return modules, floats


def _module_bytes(module: Module) -> int:
    name, header, dtype = module
    return sum(_bytes(f"{name}.{suffix}", size) for suffix, size in _sizes(header, dtype).items())


@cache  # as a budget asks for each of thousands of experts, in each format
def _sizes(module: MatrixHeader, dtype: torch.dtype) -> dict[str, int]:
    return {suffix: header.nbytes for suffix, header in headers_of(module, dtype).items()}


def _bytes(tensor: str, size: int) -> int:
    return size + checksums.entry_bytes(tensor)
