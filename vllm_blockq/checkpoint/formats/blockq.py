"""blockq's own format: a module's `QuantizedMatrix` as named tensors, and back.

    qweight       [N, blocks * block_size * bits / 8]  `residual_qweight` if there is a correction
    scales        [N, blocks]                          bytes in FP4
    global_scale  []                                   in NVFP4
    qzeros        [N, blocks * bits / 8]               unless symmetric
    column_order  [K]                                  under act-order
    correction_left, correction_right, correction_mean

config.json lists each module's shape and `Format`. docs/checkpoints.md is the specification.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from blockq_kernels.e2m1 import SCALE_TYPES
from blockq_kernels.format import FLOAT_TYPES, Correction, Format, QuantizedMatrix, ceil_div
from vllm_blockq import audit
from vllm_blockq.checkpoint.checksums import CHECKSUMS, checksum, decode
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.formats.fp4 import fp4_matrix
from vllm_blockq.checkpoint.manifest import METHOD, Manifest, MatrixHeader
from vllm_blockq.checkpoint.shards import Header
from vllm_blockq.modules import head_beside

_GLOBAL = "global_scale"
_CORRECTION = ("correction_left", "correction_right", "correction_mean")
_SUFFIXES = ("qweight", "residual_qweight", "scales", "qzeros", "column_order", *_CORRECTION)
# Stands where a quantized weight was. A reader that does not know blockq fails on its shape, where
# it would fill a missing weight at random.
PLACEHOLDER = Header((0,), torch.uint8)


class BlockqCheckpoint(Checkpoint):
    """Opening one checks its headers against the manifest, and reading a tensor its checksum.

    Whether it fits a model is for whoever builds that model to check.
    """

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder, METHOD)
        if folder.config.get("quantization_config") is None:
            raise ValueError(
                f"{folder.name} is not a blockq checkpoint: its config.json has no "
                "quantization_config. Make one with `blockq quantize`."
            )
        self.manifest = Manifest.parse(folder.config["quantization_config"])
        headers = folder.headers
        if has_checksums := self.manifest.version > 1:
            headers = {n: h for n, h in headers.items() if n != CHECKSUMS and h != PLACEHOLDER}
        self.floats = _check_tensors(self.manifest, headers)
        self._checksums = _checksums(folder, headers) if has_checksums else {}
        self.folder = folder.verifying(self._checksums)

    def matrix(self, name: str) -> QuantizedMatrix:
        module = self.modules[name]
        format, suffixes = module.format, headers_of(module)
        read = self.folder.read_all([f"{name}.{suffix}" for suffix in suffixes])
        tensors = dict(zip(suffixes, read, strict=True))
        for suffix, tensor in tensors.items():
            if tensor.is_floating_point() and not audit.is_finite(tensor):
                raise ValueError(f"{name}.{suffix} holds NaN or infinite values.")
        try:
            if format.is_fp4:
                if (factor := tensors.get(_GLOBAL)) is not None and factor <= 0:
                    raise ValueError(f"its {_GLOBAL} is {float(factor)}")
                return fp4_matrix(module, tensors["qweight"], tensors["scales"], factor)
            return QuantizedMatrix(
                tensors[_codes_suffix(format)].reshape(*tensors["scales"].shape, -1),
                tensors["scales"],
                tensors.get("qzeros"),
                columns=module.columns,
                bits=format.bits,
                block_size=format.block_size,
                correction=Correction(*(tensors[s] for s in _CORRECTION)) if format.rank else None,
                column_order=tensors.get("column_order"),
            )
        except ValueError as error:
            raise ValueError(f"{name} is invalid: {error}.") from None

    def global_scale(self, name: str) -> Tensor:
        """Read that of a module in NVFP4."""
        return self.tensor(f"{name}.{_GLOBAL}")

    def holds(self, name: str, matrix: QuantizedMatrix) -> bool:
        """Tell by its checksums, and without reading it, whether a module is this very matrix."""
        found = {f"{name}.{suffix}": checksum(each) for suffix, each in to_tensors(matrix).items()}
        return (
            self.modules[name].format == matrix.format and found.items() <= self._checksums.items()
        )

    def headers(self, name: str) -> list[Header]:
        suffixes = headers_of(self.modules[name])
        return [self.folder.headers[f"{name}.{suffix}"] for suffix in suffixes]


def to_tensors(matrix: QuantizedMatrix) -> dict[str, Tensor]:
    """Give the tensors that store a matrix, by suffix."""
    tensors = {
        _codes_suffix(matrix.format): matrix.codes.flatten(1),
        "scales": matrix.scales,
        "qzeros": matrix.zero_points,
        "column_order": matrix.column_order,
    }
    if matrix.format.is_fp4:
        tensors["scales"] = matrix.scales.to(SCALE_TYPES[matrix.kind]).view(torch.uint8)
    if (factors := matrix.global_scales) is not None:
        if (factors != factors[0]).any():
            raise ValueError("A checkpoint stores one global scale for all the rows of a module.")
        tensors[_GLOBAL] = factors[0].clone()
    if (correction := matrix.correction) is not None:
        terms = correction.left, correction.right, correction.mean
        tensors |= dict(zip(_CORRECTION, terms, strict=True))
    return {suffix: tensor.contiguous() for suffix, tensor in tensors.items() if tensor is not None}


def _codes_suffix(format: Format) -> str:
    """Name the codes, so that a reader which knows no corrections finds none."""
    return "residual_qweight" if format.rank else "qweight"


def headers_of(module: MatrixHeader, dtype: torch.dtype = torch.bfloat16) -> dict[str, Header]:
    """List every tensor that a module stores, by suffix, if integers' scales have this type."""
    rows, columns, format = module.rows, module.columns, module.format
    blocks = ceil_div(columns, format.block_size)
    row_bytes = blocks * format.block_size * format.bits // 8
    headers = {
        _codes_suffix(format): Header((rows, row_bytes), torch.uint8),
        "scales": Header((rows, blocks), torch.uint8 if format.is_fp4 else dtype),
    }
    if format.kind == "nvfp4":
        headers[_GLOBAL] = Header((), torch.float32)
    if not format.symmetric:
        headers["qzeros"] = Header((rows, ceil_div(blocks * format.bits, 8)), torch.uint8)
    if format.reordered:
        headers["column_order"] = Header((columns,), torch.int32)
    if rank := format.rank:
        shapes = (rows, rank), (rank, columns), (columns,)
        headers |= {s: Header(shape, dtype) for s, shape in zip(_CORRECTION, shapes, strict=True)}
    return headers


def _check_headers(name: str, module: MatrixHeader, found: Mapping[str, Header]) -> None:
    """Refuse tensors, given by suffix, that are not exactly the ones that a module stores."""
    dtype = found["scales"].dtype if "scales" in found else torch.bfloat16
    if dtype not in FLOAT_TYPES and not module.format.is_fp4:
        raise ValueError(f"{name}.scales is {dtype}, and must be bfloat16, float16 or float32.")
    expected = headers_of(module, dtype)
    stated = f"config.json stores {name} as {module.rows} x {module.columns} at {module.format}"
    for suffix, (shape, dtype) in expected.items():
        if suffix not in found:
            raise ValueError(f"The checkpoint lacks the tensor {name}.{suffix}; {stated}.")
        if found[suffix] != (shape, dtype):
            raise ValueError(
                f"{name}.{suffix} is {found[suffix].dtype} of shape {list(found[suffix].shape)}, "
                f"and must be {dtype} of shape {list(shape)}; {stated}."
            )
    if unknown := found.keys() - expected.keys():
        raise ValueError(f"The checkpoint has an unknown tensor {name}.{min(unknown)}; {stated}.")


def _check_tensors(manifest: Manifest, headers: Mapping[str, Header]) -> dict[str, Header]:
    """Refuse tensors that disagree with the manifest, and return those that it does not cover."""
    floats: dict[str, Header] = {}
    found: dict[str, dict[str, Header]] = defaultdict(dict)
    for tensor, header in headers.items():
        name, _, suffix = tensor.rpartition(".")
        if name in manifest.modules and suffix != "bias":
            found[name][suffix] = header
        elif suffix in _SUFFIXES:
            raise ValueError(
                f"The checkpoint has an unknown tensor {tensor}: config.json does not list "
                f"{name} among its quantized modules."
            )
        else:
            floats[tensor] = header
    for name, module in manifest.modules.items():
        _check_headers(name, module, found[name])
    if manifest.tied_table is not None:
        weights = (name.removesuffix(".weight") for name in floats if name.endswith(".weight"))
        _require_one_table(manifest.tied_table, {*manifest.modules, *weights})
    return floats


def _checksums(folder: Folder, tensors: Mapping[str, Header]) -> dict[str, str]:
    if CHECKSUMS not in folder.headers:
        raise ValueError(f"The checkpoint lacks the tensor {CHECKSUMS}.")
    if (checksums := decode(folder.read(CHECKSUMS))) is None:
        raise folder.damaged(CHECKSUMS, "cannot be decoded")
    if missing := checksums.keys() - tensors.keys():
        raise ValueError(f"The checkpoint lacks the tensor {min(missing)}, which it was made with.")
    if unknown := tensors.keys() - checksums.keys():
        raise ValueError(
            f"The checkpoint has an unknown tensor {min(unknown)}, which it was not made with."
        )
    return checksums


def _require_one_table(table: str, modules: set[str]) -> None:
    """Refuse a head beside a tied table: both vLLM and transformers would use it instead."""
    if table not in modules:
        raise ValueError(f"The checkpoint lacks {table}, which config.json calls its tied table.")
    if head := head_beside(table, modules):
        raise ValueError(
            f"The checkpoint has an unknown module {head}: config.json ties the head to {table}."
        )
