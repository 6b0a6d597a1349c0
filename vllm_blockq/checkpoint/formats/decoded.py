"""Another tool's checkpoint, seen as its float model: by that one's names, with FP8 decoded."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.activation_scales import ActivationScales
from vllm_blockq.checkpoint.formats.base import Checkpoint, SourceFormat
from vllm_blockq.checkpoint.formats.fp8 import fp8_weights
from vllm_blockq.checkpoint.formats.settings import carrying_over
from vllm_blockq.checkpoint.manifest import Manifest, MatrixHeader, require_whole_cache_scales
from vllm_blockq.modules import GPT_OSS, config_ties, tied_table

# The tools save a model as it is in memory, after they or transformers have rearranged it. vLLM's
# models know the names of the float checkpoint.
_SPARSE_BLOCK = ("mixtral", "phimoe", "minimax", "minimax_m2")
_RENAMES = (
    (r"(layers\.\d+)\.mlp\.", r"\1.block_sparse_moe."),
    (r"(block_sparse_moe)\.router\b", r"\1.gate"),
    (r"(experts\.\d+)\.gate_proj\b", r"\1.w1"),
    (r"(experts\.\d+)\.down_proj\b", r"\1.w2"),
    (r"(experts\.\d+)\.up_proj\b", r"\1.w3"),
)
# vLLM passes over some of these without a word.
_OF_A_QUANTIZER = re.compile(r"[._](weight_(scale|zero_point|g_idx)\w*|scale_inv|pre_quant_scale)$")


class DecodedCheckpoint(Checkpoint):
    """Whoever opens one then gives `complete` its modules of codes, even if there are none."""

    def __init__(self, folder: Folder, method: str, source: SourceFormat) -> None:
        with carrying_over(folder.name):
            scales = ActivationScales(folder, source.has_fp8_cache)
            require_whole_cache_scales(scales.of_cache)
        weights = folder.without(scales.tensors)
        self.as_saved = weights.decoding(fp8_weights(weights, source.fp8_tiles))  # the tool's names
        _refuse_presharded(self.as_saved)
        _refuse_gpt_oss_taken_apart(folder)
        self.float_name = partial(_float_name, folder.config.get("model_type"))
        super().__init__(self.as_saved.renamed(self.float_name), method, source.tie(folder.headers))
        self.manifest = Manifest({}, None, options={}, cache_scales=scales.of_cache)
        self.dropped = scales.dropped

    def complete(
        self, modules: Mapping[str, MatrixHeader], saved: Mapping[str, Iterable[str]]
    ) -> None:
        """Refuse a tensor that is no float, nor among those `saved` for a module by its tool."""
        taken = {self.float_name(tensor) for tensors in saved.values() for tensor in tensors}
        owners = set(map(self.float_name, saved))
        self.floats = {name: each for name, each in self.floats.items() if name not in taken}
        for tensor, header in self.floats.items():
            name, _, suffix = tensor.rpartition(".")
            is_coded = suffix == "weight" and header.dtype.itemsize == 1
            if (name in owners and suffix != "bias") or is_coded or _OF_A_QUANTIZER.search(tensor):
                raise ValueError(
                    f"The checkpoint has an unknown tensor {tensor}, which is no part of a "
                    f"{self.method} module."
                )
        weights = [name.removesuffix(".weight") for name in self.floats if name.endswith(".weight")]
        table = tied_table([*weights, *modules]) if config_ties(self.config) else None
        self.manifest = replace(self.manifest, modules=modules, tied_table=table)


def _refuse_presharded(folder: Folder) -> None:
    """In FP8 alone, MiMo-V2 keeps each rank's query, key and value together, and scales them so."""
    family = f"{folder.config.get('model_type')} {folder.config.get('architectures')}"
    for tensor in folder.decoders if re.search("mimo_v2|MiMoV2", family) else ():
        if tensor.endswith(".qkv_proj.weight"):
            with carrying_over(tensor):
                raise ValueError("its rows lie in the order of MiMo-V2's own tensor parallelism")


def _refuse_gpt_oss_taken_apart(folder: Folder) -> None:
    is_apart = (re.search(r"\.experts\.(\w+\.)?\d+\.", tensor) for tensor in folder.headers)
    if folder.config.get("model_type") == GPT_OSS and any(is_apart):
        raise ValueError(
            f"{folder.name} stores gpt-oss's experts one by one, and blockq reads them only as "
            "stacks. Use the model in MXFP4 or BF16."
        )


def _float_name(model_type: object, name: str) -> str:
    for pattern, replacement in _RENAMES if model_type in _SPARSE_BLOCK else ():
        name = re.sub(pattern, replacement, name)
    return name
