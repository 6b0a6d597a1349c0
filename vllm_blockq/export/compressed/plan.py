"""The format that vLLM's own kernels can serve each module in, with no code rounded again.

On a GPU that is what Marlin takes, the one kernel for linear layers and experts that every NVIDIA
card from Turing on has. vLLM's CPU build takes a part of that.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn
from transformers.pytorch_utils import Conv1D

from blockq_kernels.format import Format
from vllm_blockq.checkpoint.formats.fp4 import NVFP4
from vllm_blockq.checkpoint.manifest import MatrixHeader
from vllm_blockq.convert.architecture import tables_of
from vllm_blockq.export.contents import Contents
from vllm_blockq.export.widening import holds
from vllm_blockq.modules import EXPERT, GPT_OSS, Module, Role, is_down_projection

CODES = ((4, True), (4, False), (8, True))  # bits and symmetry, from the smallest
GROUP_SIZES = (128, 64, 32)
_ROW_MULTIPLE = 32  # the CPU's; a GPU needs 8, to cut packed zero points between fused parts
_EXPERT_HIDDEN_MULTIPLE = 128
# By model type: layers that vLLM builds unquantized, or whose rows it reorders only in part.
_ONLY_IN_FLOAT = {
    "bloom": r"\.query_key_value$",
    **dict.fromkeys(("k2_horizon", "llama4_text"), r"\.q_proj$"),
    **dict.fromkeys(("falcon_mamba", "jamba", "mamba"), r"\.(mamba|mixer)\."),
}
_IN_A_LAYER = re.compile(r"(^|\.)layers?\.\d+\.")


@dataclass(frozen=True)
class Choice:
    format: Format | None  # None is floats
    cause: str = ""  # of a change


def plan_export(contents: Contents, cpu: bool) -> dict[str, Choice]:
    """Choose for each quantized module. Those that vLLM runs as one layer get one choice."""
    modules = contents.checkpoint.modules
    layers = defaultdict(list)
    for name in modules:
        layers[_layer_of(name)].append(name)
    with_floats = {_layer_of(name) for name in float_matrices(contents)}
    heads = [head for _, head in tables_of(contents.model)]
    family = contents.model.config.get_text_config().model_type
    choices: dict[str, Choice] = {}
    for layer, names in layers.items():
        place, is_experts = contents.places.get(names[0]), bool(EXPERT.fullmatch(names[0]))
        if is_experts and family == GPT_OSS:
            raise ValueError(
                f"blockq cannot export gpt-oss's quantized experts, such as {names[0]}. "
                "Quantize a BF16 source with --skip '*.experts.*'. vLLM serves one in MXFP4 itself."
            )
        if place and (isinstance(place.layer, nn.Embedding) or place.layer in heads):
            choice = _floats(
                "only some of vLLM's models take a table's codes, and none a correction"
            )
        elif not (is_experts or (place and isinstance(place.layer, nn.Linear | Conv1D))):
            choice = _floats("it is no linear layer of the model")
        elif family in _ONLY_IN_FLOAT and re.search(_ONLY_IN_FLOAT[family], layer):
            choice = _floats(f"vLLM's {family} does not load this layer's codes faithfully")
        elif layer in with_floats:
            choice = _floats("vLLM runs it as one layer with a module that is in float")
        else:
            choice = _choose({name: modules[name] for name in names}, is_experts, cpu)
        if choice.format == NVFP4 and not _shares_global_scales(contents, names):
            choice = _floats("vLLM needs one global scale for the parts of a fused layer in NVFP4")
        choices |= dict.fromkeys(names, choice)
    if "bert" in family:
        _require_one_format(contents, choices)
    return choices


def float_matrices(contents: Contents) -> list[str]:
    """Name the modules that the checkpoint holds in float, and each of its stacks of experts."""
    floats = contents.checkpoint.floats.items()
    return [
        name.removesuffix(".weight") for name, header in floats if _is_matrix(name, header.shape)
    ]


def runs_on_cpu(name: str, format: Format | None) -> bool:
    return format is None or _fits_cpu(format, bool(EXPERT.fullmatch(name)))


def _require_one_format(contents: Contents, choices: Mapping[str, Choice]) -> None:
    """vLLM misnames an encoder's layers, and leaves one unloaded if it expects another format."""
    formats = dict.fromkeys(float_matrices(contents)) | {n: c.format for n, c in choices.items()}
    inner = {format: name for name, format in formats.items() if _IN_A_LAYER.search(name)}
    if len(inner) > 1:
        first, second = (f"{name} would be {f or 'floats'}" for f, name in list(inner.items())[:2])
        raise ValueError(
            f"vLLM needs one format in all the layers of a BERT, and {first}, but {second}. "
            "Quantize the model again with no --skip or --overrides."
        )


def _is_matrix(tensor: str, shape: Sequence[int]) -> bool:
    return len(shape) >= 2 and not tensor.endswith("bias")


def _layer_of(name: str) -> str:
    expert = EXPERT.fullmatch(name)
    return expert["layer"] if expert else Module(name, Role.LINEAR).group


def _fits_cpu(format: Format, is_experts: bool) -> bool:
    # Its experts' kernel needs AMX, and rounds the activations to 8 bits.
    return format.bits == 4 and not (format.is_fp4 or is_experts)


def _choose(layer: Mapping[str, MatrixHeader], is_experts: bool, cpu: bool) -> Choice:
    parts = layer.values()
    formats = {part.format for part in parts}
    if any(format.rank for format in formats):
        return _floats("the format has no corrections")
    if any(format.reordered for format in formats):
        return _floats("vLLM serves no column order")
    is_nvfp4 = formats == {NVFP4}
    if any(format.kind == NVFP4.kind for format in formats) and not is_nvfp4:
        return _floats("vLLM serves NVFP4 only in blocks of 16, and for a whole layer")
    least_block = min(GROUP_SIZES if is_nvfp4 else (format.block_size for format in formats))
    if least_block < min(GROUP_SIZES):
        return _floats(f"vLLM needs blocks of {min(GROUP_SIZES)} or more")
    whole = (size for size in GROUP_SIZES if not any(part.columns % size for part in parts))
    size = next((size for size in whole if size <= least_block), None)
    if size is None or any(part.rows % _ROW_MULTIPLE for part in parts):
        return _floats(f"vLLM needs rows and columns in multiples of {_ROW_MULTIPLE}")
    hidden_sizes = (part.rows for name, part in layer.items() if is_down_projection(name))
    if is_experts and any(hidden % _EXPERT_HIDDEN_MULTIPLE for hidden in hidden_sizes):
        return _floats(f"experts need a hidden size in multiples of {_EXPERT_HIDDEN_MULTIPLE}")
    # MXFP4 becomes integers, as vLLM would round its activations to 4 bits on some cards.
    candidates = (Format(bits, size, symmetric) for bits, symmetric in CODES)
    holding = (new for new in candidates if all(holds(new, old) for old in formats))
    new = NVFP4 if is_nvfp4 else next(holding, None)
    if new is None:
        return _floats("vLLM needs 8-bit codes to be symmetric, as --symmetric makes them")
    if cpu and not _fits_cpu(new, is_experts):
        return _floats("vLLM's CPU build takes only integers of 4 bits, and none for experts")
    return Choice(new, f"Widened to {new}: the nearest that vLLM serves for the whole layer.")


def _shares_global_scales(contents: Contents, names: Sequence[str]) -> bool:
    fused = defaultdict(set)
    for name in names:
        scale = float(contents.checkpoint.global_scale(name))
        fused[name.rpartition(".")[0], is_down_projection(name)].add(scale)
    return all(len(scales) == 1 for scales in fused.values())


def _floats(cause: str) -> Choice:
    return Choice(None, f"Stored as floats: {cause}.")
