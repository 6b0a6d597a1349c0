"""compressed-tensors, from llm-compressor: integers, and what `fp8.py` and `fp4.py` have.

    weight_packed      [N, K * bits / 32]       packed along K, with N and K in weight_shape
    weight             [N, K]                   or else signed bytes, at any width
    weight_scale       [N, groups]              fewer rows, if several share their scales
    weight_zero_point  [N * bits / 32, groups]  packed along N, or signed bytes like the scales
    weight_g_idx       [K]                      each column's group

Up to 0.17 a word holds only whole codes, and later they are a stream. The words' count tells which.

Targets may name classes, which a checkpoint does not record. So a module that no target names takes
the scheme that its tensors fit, among those whose targets name nothing.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from blockq_kernels.bitstream import join_bytes
from blockq_kernels.format import FLOAT_TYPES, middle_code
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.formats.foreign import IntegerFormat, module_names
from vllm_blockq.checkpoint.formats.fp4 import Fp4
from vllm_blockq.checkpoint.formats.fp8 import ROW, TENSOR, Tile
from vllm_blockq.checkpoint.formats.groups import Grouping, Values, is_reordered, require_width
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.rules import Rules
from vllm_blockq.checkpoint.formats.settings import (
    WHOLE_ROW,
    Settings,
    carrying_over,
    flag,
    group_size,
    refuse_features,
    require_layout,
    section,
)
from vllm_blockq.checkpoint.formats.words import Packing, as_stream, divides_a_word, split_words
from vllm_blockq.modules import is_embedding

_PACKED, _BYTES, _ZEROS, _INDEX = "weight_packed", "weight", "weight_zero_point", "weight_g_idx"
_LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
_GLOBAL = "weight_global_scale"
_FP4 = {  # by the strategy and the group size
    ("tensor_group", 16): Fp4(_PACKED, "weight_scale", _GLOBAL, divides=True),
    ("group", 32): Fp4(_PACKED, "weight_scale"),
}
_INTEGERS = (torch.int32, torch.int64)
_CLASSES = {"Embedding": True, "Linear": False}  # whether a module of that class is an embedding


@dataclass(frozen=True)
class _Scheme:
    bits: int
    is_float: bool
    symmetric: bool
    tile: Tile
    scatters: bool  # a group's columns over the row, as its g_idx says

    @classmethod
    def parse(cls, group: Settings) -> Self | Fp4 | None:
        """Parse a config group, or give None if it leaves its modules' weights in float."""
        if not (weights := section(group, "weights")):
            return None
        kind, bits = str(weights.get("type", "int")).lower(), weights["num_bits"]
        symmetric = flag(weights, "symmetric") is not False
        if kind == "int":
            require_width(bits)
        elif kind != "float" or bits not in (4, 8) or not symmetric:
            raise ValueError("its weights are neither integers nor symmetric FP8 or FP4")
        require_layout(group, ["format"], *_LAYOUTS)
        refuse_features(weights, dynamic="scales that are computed as it runs")
        if (kind, bits) == ("float", 4):
            return _fp4(weights)
        scatters = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
        return cls(bits, kind == "float", symmetric, _tile(weights), scatters)


def _fp4(weights: Settings) -> Fp4:
    strategy, size = str(weights.get("strategy")).lower(), group_size(weights, "group_size")
    if size is None or (strategy, size) not in _FP4:
        raise ValueError(
            f"its 4-bit floats have the strategy {strategy!r} and a group_size of {size}, which is "
            "neither NVFP4 nor MXFP4"
        )
    return _FP4[strategy, size]


def _tile(weights: Settings) -> Tile:
    size = group_size(weights, "group_size")
    implied = {None: "tensor", WHOLE_ROW: "channel"}.get(size, "group")
    strategy = str(weights.get("strategy") or implied).lower()
    if strategy not in ("tensor", "channel", "group", "block"):
        raise ValueError(f"it has the strategy {strategy!r}")
    if (strategy == "group") != (implied == "group"):
        raise ValueError(f"it has the strategy {strategy!r}, and a group_size of {size}")
    if strategy != "block":
        refuse_features(weights, block_structure=f"the strategy {strategy!r}, and blocks")
        return {"tensor": TENSOR, "channel": ROW, "group": Tile(1, size)}[strategy]
    sides = weights["block_structure"]
    if isinstance(sides, str):  # as it was at first, such as "128x128"
        sides = [int(side) if side.isdecimal() else side for side in sides.split("x")]
    return Tile.parse("block_structure", sides)


class CompressedTensors(IntegerFormat):
    SUFFIXES = (_PACKED, "weight_shape", "weight_scale", _ZEROS, _INDEX, _GLOBAL)
    GROUP_INDEX = _INDEX

    def __init__(self, settings: Settings) -> None:
        refuse_features(settings, transform_config="rotations")
        cache = section(settings, "kv_cache_scheme")
        self.has_fp8_cache = (cache.get("type"), cache.get("num_bits")) == ("float", 8)
        require_layout(section(settings, "sparsity_config"), ["format"], "dense")
        groups = section(settings, "config_groups")
        schemes = [(group, _Scheme.parse(group)) for group in (section(groups, n) for n in groups)]
        self._rules = Rules(
            (target, (target, scheme))
            for group, scheme in schemes
            if scheme
            for target in _targets(group)
        )
        require_layout(settings, ["format"], *_LAYOUTS, "mixed-precision")

    def open(self, folder: Folder, method: str) -> Checkpoint:
        with carrying_over(folder.name):
            self._rules.match(module_names(folder))
        self._strays = list(
            dict.fromkeys((_CLASSES.get(t), each) for t, each in self._rules.strays)
        )
        return super().open(folder, method)

    def fp8_tiles(self, module: str) -> list[Tile]:
        return [scheme.tile for scheme in self._schemes(module, is_float=True)]

    def modules(self, folder: Folder) -> dict[str, Parts]:
        modules = super().modules(folder)
        for name, parts in modules.items():
            if _PACKED not in parts and f"{name}.{_BYTES}" in folder.headers:
                modules[name] = replace(
                    parts, tensors={**parts.tensors, _BYTES: f"{name}.{_BYTES}"}
                )
        return modules

    def reader(self, parts: Parts) -> IntegerFormat | Fp4:
        is_in_bytes = _PACKED in parts and parts.header(_PACKED).dtype == torch.uint8
        if not (is_in_bytes or _GLOBAL in parts):
            return self
        kinds = [scheme for scheme in self._targeting(parts.owner) if isinstance(scheme, Fp4)]
        if not kinds:
            raise ValueError("its tensors are those of FP4, and its settings do not say so")
        return max(kinds, key=lambda kind: bool(kind.global_scale) == (_GLOBAL in parts))

    def grouping(self, parts: Parts) -> Grouping:
        parts.require_whole_zeros(_ZEROS)
        rows, columns = _sides(parts)
        scheme = self._scheme(parts, rows, columns)
        size, stored = scheme.tile.within(rows, columns)[1], parts.header("weight_scale").shape
        packing = _packing(parts, columns, scheme.bits)
        if _PACKED in parts:
            parts.require(_PACKED, (rows, packing.words_for(columns, scheme.bits)), [torch.int32])
        parts.require("weight_scale", stored, FLOAT_TYPES)
        if _ZEROS in parts and parts.header(_ZEROS).dtype == torch.int8:
            parts.require(_ZEROS, stored, [torch.int8])
        elif _ZEROS in parts or not scheme.symmetric:
            height, groups = scheme.tile.grid(rows, columns)
            parts.require(_ZEROS, (packing.words_for(height, scheme.bits), groups), [torch.int32])
        if scheme.symmetric and _ZEROS in parts:
            height, groups = scheme.tile.grid(rows, columns)
            zeros = _unsigned(parts.read(_ZEROS).reshape(-1, groups), scheme.bits, packing)[:height]
            if (zeros != middle_code(scheme.bits)).any():
                raise ValueError(f"its settings call it symmetric, and its {_ZEROS} is not 0")
        reordered = False
        if _INDEX in parts:
            parts.require(_INDEX, (columns,), _INTEGERS)
            index = parts.read(_INDEX)
            reordered = bool((index != -1).any()) and is_reordered(index, size)  # -1 is unset
            if reordered and not scheme.scatters:
                raise ValueError(f"its {_INDEX} gives an activation order, and its actorder none")
        elif scheme.scatters and size < columns:
            raise ValueError(f"it has activation order (actorder), and no {_INDEX} that gives it")
        return Grouping.of(rows, columns, scheme.bits, size, scheme.symmetric, reordered)

    def values(self, parts: Parts, grouping: Grouping) -> Values:
        bits, sides = grouping.bits, (grouping.rows, grouping.columns)
        packing = _packing(parts, grouping.columns, bits)
        height = self._scheme(parts, *sides).tile.within(*sides)[0]

        def for_each_row(shared: Tensor) -> Tensor:
            return shared.reshape(-1, grouping.groups).repeat_interleave(height, dim=0)[
                : grouping.rows
            ]

        if _PACKED in parts:
            codes = as_stream(parts.read(_PACKED), bits, packing)
        else:
            codes = join_bytes(_unsigned(parts.read(_BYTES), bits, packing), bits)
        zeros = None if grouping.format.symmetric else _unsigned(parts.read(_ZEROS), bits, packing)
        scales = for_each_row(parts.read("weight_scale"))
        return Values(codes, scales, None if zeros is None else for_each_row(zeros))

    def _targeting(self, module: str) -> list[_Scheme | Fp4]:
        named = [scheme for _, scheme in self._rules.of(module)]
        others = (s for for_table, s in self._strays if for_table in (None, is_embedding(module)))
        return named or list(others)

    def _schemes(self, module: str, is_float: bool) -> list[_Scheme]:
        schemes = (each for each in self._targeting(module) if isinstance(each, _Scheme))
        return [scheme for scheme in schemes if scheme.is_float == is_float]

    def _scheme(self, parts: Parts, rows: int, columns: int) -> _Scheme:
        scales = parts.header("weight_scale").shape
        words = parts.sides(_PACKED)[1] if _PACKED in parts else None
        fitting = [
            scheme
            for scheme in self._schemes(parts.owner, is_float=False)
            if min(rows, columns) > 0
            and (words is None or _packings(words, columns, scheme.bits))
            and scheme.tile.grid(rows, columns) == (*scales, 1, 1)[:2]
        ]
        readings = {(each.bits, each.tile.within(rows, columns)) for each in fitting}
        if len(readings) != 1:
            raise ValueError(
                f"{'several' if readings else 'none'} of the config_groups that target it fit "
                f"{rows} x {columns} weights in {f'{words} words a row' if words else 'bytes'}, "
                f"with scales of shape {list(scales)}"
            )
        # Of those that read alike, the one that asks for the tensors which are there.
        has = _ZEROS in parts, _INDEX in parts
        return max(fitting, key=lambda each: (each.symmetric != has[0], each.scatters == has[1]))


def _sides(parts: Parts) -> tuple[int, int]:
    if _BYTES in parts:
        parts.require(_BYTES, parts.sides(_BYTES), [torch.int8])
        return parts.sides(_BYTES)
    parts.sides(_PACKED)
    parts.require("weight_shape", (2,), _INTEGERS)
    rows, columns = parts.read("weight_shape").tolist()
    return rows, columns


def _packings(words: int, columns: int, bits: int) -> list[Packing]:
    both = [Packing.STREAM] if divides_a_word(bits) else [Packing.STREAM, Packing.PADDED]
    return [packing for packing in both if packing.words_for(columns, bits) == words]


def _packing(parts: Parts, columns: int, bits: int) -> Packing:
    if _PACKED not in parts:
        return Packing.STREAM
    packing, *others = _packings(parts.sides(_PACKED)[1], columns, bits)
    if others:
        raise ValueError(f"its {columns} columns are too few to tell how its words are packed")
    return packing


def _targets(group: Settings) -> list[str]:
    targets = group.get("targets") or ["Module"]
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in targets):
        raise ValueError("its targets are not a list of names")
    return targets


def _unsigned(values: Tensor, bits: int, packing: Packing) -> Tensor:
    """Give one to a byte, from signed bytes or from words that are packed along N."""
    if values.dtype != torch.int8:
        return split_words(values.T, bits, packing).T
    shifted = values.view(torch.uint8) + middle_code(bits)  # which wraps around
    if int(shifted.max()) >> bits:
        raise ValueError(f"its codes or zero points do not fit in {bits} bits")
    return shifted
