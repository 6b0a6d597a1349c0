"""Finding which rows and columns of a quantized checkpoint go to each layer.

Each model's own `load_weights` renames, splits and reorders its tensors, and vLLM's layers then
cut out their rank's shard. All that code expects floats, so it gets a `ProxyTensor` for each
quantized matrix: a tensor with the float weight's shape, whose elements only know where they came
from. A layer's `ShardMap` notes which rows and columns end up in it, and when loading ends, exactly
those are read from the `RowSource` as one `Shard`.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from blockq_kernels import QuantizedMatrix, dequantize
from blockq_kernels.slicing import Shard, pad_rows, stack_shards, take_columns, take_rows
from vllm_blockq import audit
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.modules import EXPERT, is_down_projection

aten = torch.ops.aten
# What moves elements about and changes none, with what does the same to their numbers.
_MOVES: dict[Any, Callable[..., Any] | None] = {
    **dict.fromkeys([aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind]),
    **dict.fromkeys([aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze]),
    **dict.fromkeys([aten.cat, aten.stack, aten.index, aten.index_select]),
    **dict.fromkeys([aten.view, aten._unsafe_view], torch.reshape),
    **dict.fromkeys([aten.alias, aten.detach, aten.clone, aten._to_copy], lambda ids, **_: ids),
}
NO_ROW = -1


class ProxyTensor(Tensor):
    """Passes for a quantized matrix's float weight, and holds each element's row and column.

    Both are broadcast, and so small. Moving elements gives another proxy. Any other operation gets
    the dequantized floats.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: "RowSource", rows: Tensor, columns: Tensor) -> Self:
        return cls._make_wrapper_subclass(cls, rows.shape, dtype=source.dtype, device="cpu")  # type: ignore[arg-type]

    def __init__(self, source: "RowSource", rows: Tensor, columns: Tensor) -> None:
        self.source, self.rows, self.columns = source, rows, columns

    @classmethod
    def of(cls, source: "RowSource", name: str) -> Self:
        module, first = source.modules[name], source.first_row[name]
        rows = torch.arange(first, first + module.rows, dtype=torch.int32, device="cpu")
        columns = torch.arange(module.columns, dtype=torch.int32, device="cpu")
        return cls(source, *torch.broadcast_tensors(rows[:, None], columns))

    @property
    def is_upright(self) -> bool:
        """Whether each line along the last axis lies within one stored row."""
        rows = _unrepeated(self.rows)
        return bool((rows == rows[..., :1]).all())

    def floats(self) -> Tensor:
        rows, places = _unrepeated(self.rows).unique(return_inverse=True)
        return self.source.floats(rows.long())[places, _unrepeated(self.columns)]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        floats: list[Any] = [
            x for x in tree_leaves(args) if torch.is_tensor(x) and x.is_floating_point()
        ]
        if func.overloadpacket in _MOVES and all(isinstance(x, cls) for x in floats):
            move = _MOVES[func.overloadpacket] or func
            rows = move(*tree_map_only(cls, lambda x: x.rows, args), **kwargs)
            columns = move(*tree_map_only(cls, lambda x: x.columns, args), **kwargs)
            return tree_map(lambda *ids: cls(floats[0].source, *ids), rows, columns)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ValueError(f"the model changes it in place, with {func.overloadpacket}")
        if func is aten.copy_.default and (shard_map := ShardMap.of(args[0])):
            shard_map.note(*args[:2])
            return args[0]
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return func(*tree_map_only(cls, cls.floats, args), **kwargs)


class ShardMap:
    """Which stored row was copied to each row of a weight that has no memory."""

    source: "RowSource"

    def __init__(self, weight: Tensor) -> None:
        self.rows = torch.full(weight.shape[:-1], NO_ROW, device="cpu")
        self._width = weight.shape[-1]
        self._columns: range | None = None
        vars(weight.untyped_storage())["blockq_shard_map"] = self  # there, every view finds it

    @staticmethod
    def of(view: Tensor) -> "ShardMap | None":
        return vars(view.untyped_storage()).get("blockq_shard_map")

    def note(self, target: Tensor, proxy: ProxyTensor) -> None:
        columns = _unrepeated(proxy.columns)
        start = int(columns.min())
        run = range(start, start + self._width)
        if not (
            target.shape == proxy.shape
            and (target.shape[-1], target.stride(-1)) == (self._width, 1)
            and proxy.is_upright
            and (columns == torch.arange(run.start, run.stop, device="cpu")).all()
            and self._columns in (None, run)
        ):
            raise ValueError(f"its layer takes whole rows of {self._width} columns, in order")
        self.source, self._columns = proxy.source, run
        strides = [stride // self._width for stride in target.stride()[:-1]]
        first = target.storage_offset() // self._width
        rows = self.rows.as_strided(target.shape[:-1], strides, first).copy_(proxy.rows[..., 0])
        self.source.note_taken(rows, self._width)

    def read(self, rows: Tensor, device: torch.device) -> Shard:
        """Read `rows`, which are this map's, in any order, and with NO_ROW for padding."""
        assert self._columns is not None
        return self.source.gather(rows, self._columns, device)


def _unrepeated(ids: Tensor) -> Tensor:
    """Undo broadcasting."""
    return ids[tuple(slice(None if stride else 1) for stride in ids.stride())]


class RowSource:
    """All the quantized rows of a checkpoint, numbered through."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self.checkpoint = checkpoint
        self.reader = FoldedExperts(checkpoint)
        self.dtype = dtype
        self.modules = modules = checkpoint.manifest.modules
        self.taken: Counter[str] = Counter()  # how many weights of each module went to a layer
        self.floats_on_offer = set(checkpoint.floats)
        self.dequantized: set[str] = set()
        starts = [0, *accumulate(module.rows for module in modules.values())]
        self.first_row = dict(zip(modules, starts, strict=False))
        self._names, self._starts = list(modules), torch.tensor(starts, device="cpu")

    def modules_of(self, rows: Tensor) -> dict[str, int]:
        """The modules that have any of these rows, in order, and how many each has."""
        places = self._places_of(rows[rows != NO_ROW])
        found, counts = (each.tolist() for each in places.unique(return_counts=True))
        return {self._names[place]: count for place, count in zip(found, counts, strict=True)}

    def runs_of_one_format(self, rows: Tensor) -> tuple[Tensor, ...]:
        places, counts = self._places_of(rows).unique_consecutive(return_counts=True)
        formats = (self.modules[self._names[place]].format for place in places.tolist())
        runs = groupby(zip(formats, counts.tolist(), strict=True), itemgetter(0))
        return rows.split_with_sizes([sum(count for _, count in run) for _, run in runs])

    def has_column_order(self, rows: Tensor) -> bool:
        names = self.modules_of(rows)
        reordered = (name for name in names if self.modules[name].format.reordered)
        return not all(map(self.reader.is_folded, reordered))

    def note_taken(self, rows: Tensor, columns: int) -> None:
        self.taken.update({name: count * columns for name, count in self.modules_of(rows).items()})

    def gather(self, rows: Tensor, columns: range, device: torch.device) -> Shard:
        """These rows in this order, with zeros for NO_ROW."""
        wanted = rows[rows != NO_ROW].unique()
        counts = self.modules_of(wanted)
        runs = dict(zip(counts, wanted.split(list(counts.values())), strict=True))
        shard = self._stacked(runs, columns, device)
        places = torch.searchsorted(wanted, rows.contiguous()).where(rows != NO_ROW, len(wanted))
        return Shard(take_rows(pad_rows(shard.matrix, 1), places.to(device)), shard.inputs)

    def floats(self, rows: Tensor) -> Tensor:
        """Whole rows, dequantized."""
        names = list(self.modules_of(rows))
        self.dequantized.update(names)
        columns, cpu = range(self.modules[names[0]].columns), torch.device("cpu")
        runs = self.runs_of_one_format(rows)
        return torch.cat([dequantize(self.gather(run, columns, cpu).matrix) for run in runs])

    def _places_of(self, rows: Tensor) -> Tensor:
        """The number of each row's module."""
        return torch.bucketize(rows, self._starts, right=True) - 1

    def _stacked(self, runs: dict[str, Tensor], columns: range, device: torch.device) -> Shard:
        parts = [self._part(name, rows, columns, device) for name, rows in runs.items()]
        try:
            return stack_shards(parts)
        except ValueError as error:
            first, *_, last = runs
            raise ValueError(f"vLLM fuses {first} with {last}, and {error}.") from None

    def _part(self, name: str, rows: Tensor, columns: range, device: torch.device) -> Shard:
        matrix = self.reader.matrix(name).to(device, self.dtype)
        audit.require_in_range(name, matrix)
        matrix = take_rows(matrix, (rows - self.first_row[name]).to(device))
        return take_columns(matrix, columns.start, columns.stop)


class FoldedExperts:
    """Reads a checkpoint, and folds away the act-order permutation of experts' down projections.

    Their inputs are the outputs of the expert's other projections, so storing those rows in that
    order gives the same function. The kernels then never reorder between the two GEMMs, and tensor
    parallelism can cut the expert anywhere. All else comes as it is stored.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._downs = {
            name.rpartition(".")[0]: name
            for name, module in checkpoint.manifest.modules.items()
            if module.format.reordered and EXPERT.fullmatch(name) and is_down_projection(name)
        }

    def is_folded(self, name: str) -> bool:
        return self._downs.get(name.rpartition(".")[0]) == name

    def matrix(self, name: str) -> QuantizedMatrix:
        matrix = self._checkpoint.matrix(name)
        if self.is_folded(name):
            return replace(matrix, column_order=None)
        rows = self._row_order(name, matrix.rows)
        return matrix if rows is None else take_rows(matrix, rows)

    def tensor(self, name: str) -> Tensor:
        tensor = self._checkpoint.tensor(name)
        rows = self._row_order(name, len(tensor)) if tensor.ndim else None
        return tensor if rows is None else tensor[rows]

    def _row_order(self, name: str, rows: int) -> Tensor | None:
        module = name.removesuffix(".weight").removesuffix(".bias")
        down = self._downs.get(module.rpartition(".")[0])
        if down is None or down == module or not EXPERT.fullmatch(module):
            return None
        order = self._checkpoint.column_order(down)
        if rows % len(order):
            raise ValueError(f"{name} has {rows} rows, and {down} has {len(order)} columns.")
        # Gate and up may be one module.
        return torch.cat([order + first for first in range(0, rows, len(order))])


def track_shards(weight: Any) -> nn.Parameter:
    """Give a weight a shard map for this load and for each reload, and return its twin."""
    weight_loader = weight.weight_loader

    @wraps(weight_loader)
    def note(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not param.is_meta:  # a reload repeats each call on floats, which nothing reads
            return True
        if ShardMap.of(param) is None:
            ShardMap(param)
        return weight_loader(param, *args, **kwargs)

    ShardMap(weight)
    weight.weight_loader = note
    # It shares the storage, and so the shard maps, but has no loader that keeps its layer alive.
    return nn.Parameter(weight.data, requires_grad=False)


def take_shard_map(weight: Tensor, name: str) -> ShardMap:
    """Detach a complete map: vLLM keeps the weight, and must not keep the checkpoint open."""
    shard_map: ShardMap = vars(weight.untyped_storage()).pop("blockq_shard_map")
    if (absent := shard_map.rows == NO_ROW).any():
        raise ValueError(
            f"The checkpoint's quantized rows fill {'none' if absent.all() else 'only part'} of "
            f"{name}. Check that config.json matches the weights. If it does, the model computes "
            "this weight from others, and needs the float original."
        )
    return shard_map
