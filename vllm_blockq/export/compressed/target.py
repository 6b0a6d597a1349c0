"""A checkpoint that vLLM serves with its own kernels."""

from collections.abc import Iterator
from pathlib import Path

import torch
from compressed_tensors.compressors.pack_quantized import pack_to_int32
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from blockq_kernels import QuantizedMatrix, dequantize
from blockq_kernels.e2m1 import SCALE_TYPES
from blockq_kernels.format import middle_code, row_chunks
from vllm_blockq.checkpoint.folder import CONFIG, write_json
from vllm_blockq.checkpoint.formats.fp4 import NVFP4
from vllm_blockq.checkpoint.shard_writer import SHARD_BYTES, ShardWriter
from vllm_blockq.export.compressed.config import quantization_config
from vllm_blockq.export.compressed.plan import plan_export, runs_on_cpu
from vllm_blockq.export.contents import Contents
from vllm_blockq.export.growth import Growth
from vllm_blockq.export.target import Target
from vllm_blockq.export.widening import widened


class CompressedTensors(Target):
    library = "vllm"
    usage = "With this folder or its name as `PATH`:\n\n```sh\nvllm serve PATH\n```"

    def __init__(self, contents: Contents, cpu: bool) -> None:
        self._contents, self._plan = contents, plan_export(contents, cpu)
        self._formats = {name: c.format for name, c in self._plan.items() if c.format}
        self.growth, self.limits = Growth(), []
        if contents.checkpoint.manifest.cache_scales:
            self.limits.append("It lacks the checkpoint's scales for an FP8 KV cache.")
        if not self._formats:
            self.limits.append("No module is quantized, so this is a plain float checkpoint.")
        elif not all(runs_on_cpu(name, format) for name, format in self._formats.items()):
            self.limits.append(
                "vLLM needs a GPU for these experts, FP4 or 8-bit codes. "
                "`blockq export --cpu` stores them as floats."
            )
        else:
            self.limits.append("vLLM needs a GPU for these codes, or a CPU with AVX-512.")
        if self._formats and any(".experts." in name for name in contents.sizes):
            self.limits.append(
                "It is for vLLM alone: transformers drops the zero points of such experts, and "
                "does not find those in float."
            )
        in_nvfp4 = (name for name, format in self._formats.items() if format == NVFP4)
        scales = map(contents.checkpoint.global_scale, in_nvfp4)
        if moved := sum(bool(1 / (1 / scale) != scale) for scale in scales):
            self.limits.append(
                f"The global scale moves by one float32 step in {moved:,} of the NVFP4 modules, as "
                "the format stores its reciprocal. Their codes and block scales are unchanged."
            )

    def write(self, folder: Path) -> int:
        config = dict(self._contents.config)
        if self._formats:
            config["quantization_config"] = quantization_config(self._formats, self._contents)
        write_json(folder / CONFIG, config)
        shards = ShardWriter(folder, SHARD_BYTES)
        for tensors in self._modules():
            shards.add(tensors)
        shards.finish()
        return shards.total_bytes

    def _modules(self) -> Iterator[dict[str, Tensor]]:
        for name in self._contents.checkpoint.floats:
            yield {name: self._contents.tensor(name)}
        for name in self._plan:
            yield {f"{name}.{suffix}": tensor for suffix, tensor in self._tensors(name).items()}

    def _tensors(self, name: str) -> dict[str, Tensor]:
        matrix, choice = self._contents.matrix(name), self._plan[name]
        if choice.format:
            tensors = _packed(widened(matrix, choice.format))
        else:
            if matrix.global_scales is not None:  # 16 bits would round its weights
                matrix = matrix.to(dtype=torch.float32)
            place, weight = self._contents.places.get(name), dequantize(matrix)
            tensors = {"weight": weight.T if place and isinstance(place.layer, Conv1D) else weight}
        if choice.format != matrix.format:
            size = sum(tensor.nbytes for tensor in tensors.values())
            self.growth.add(name, choice.cause, self._contents.sizes[name], size)
        return tensors


def _packed(matrix: QuantizedMatrix) -> dict[str, Tensor]:
    if matrix.global_scales is not None:
        return {
            "weight_packed": matrix.codes.flatten(1),
            "weight_scale": matrix.scales.to(SCALE_TYPES[matrix.kind]),
            "weight_global_scale": 1 / matrix.global_scales[:1],
        }

    def signed(codes: Tensor) -> Tensor:
        return (codes.short() - middle_code(matrix.bits)).to(torch.int8)

    codes, zeros = [], []
    for rows in row_chunks(matrix.rows, matrix.columns, matrix.device):
        fields = matrix.fields(rows)
        codes.append(pack_to_int32(signed(fields.codes.flatten(1)), matrix.bits))
        zeros.append(signed(fields.zeros))
    tensors = {
        "weight_packed": torch.cat(codes),
        "weight_scale": matrix.scales,
        "weight_shape": torch.tensor([matrix.rows, matrix.columns]),
    }
    if not matrix.format.symmetric:
        tensors["weight_zero_point"] = pack_to_int32(torch.cat(zeros), matrix.bits, packed_dim=0)
    return tensors
