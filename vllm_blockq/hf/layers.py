"""The modules that take the place of transformers' linear layers, tables and experts."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from blockq_kernels import (
    PackedMatrix,
    QuantizedMatrix,
    dequantize,
    embedding,
    linear,
    pack,
    unpack,
)
from blockq_kernels.ops.linear import prepare
from vllm_blockq import audit

Multiply = Callable[[Tensor, PackedMatrix, Tensor | None], Tensor]


class Matrix(nn.Module):
    """A `PackedMatrix` that follows its model's `to`. A tied model's two layers share one.

    `wide_in` has the types of model in which its layer stays in float32, as T5's `wo` does in
    float16. The kernels have no float32, so on a GPU it then runs in bfloat16, of the same range.
    """

    def __init__(
        self, name: str, matrix: QuantizedMatrix, like: Tensor, wide_in: Collection[torch.dtype]
    ) -> None:
        super().__init__()
        self.name, self._wide_in, self._model_dtype = name, wide_in, like.dtype
        self.hold(self._packed_like(matrix, like))

    @property
    def dtype(self) -> torch.dtype:
        """Give the type of the layer's inputs and outputs."""
        return torch.float32 if self._model_dtype in self._wide_in else self._model_dtype

    @property
    def packed(self) -> PackedMatrix:
        return PackedMatrix(self.data, self.layout)

    def hold(self, packed: PackedMatrix, multiply: Multiply = linear) -> None:
        self.data, self.layout = nn.Parameter(packed.data, requires_grad=False), packed.layout
        self.multiply = multiply

    def extra_repr(self) -> str:
        return f"{self.layout.rows} x {self.layout.columns}, {self.layout.format}"

    def _kernel_dtype(self, like: Tensor) -> torch.dtype:
        if like.dtype not in self._wide_in:
            return like.dtype
        return torch.bfloat16 if like.is_cuda else torch.float32

    def _packed_like(self, matrix: QuantizedMatrix, like: Tensor, bits: int = 16) -> PackedMatrix:
        matrix = matrix.to(like.device, self._kernel_dtype(like))
        audit.require_in_range(self.name, matrix)
        return pack(matrix, activation_bits=bits)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the matrix, whose scales lie among bytes that a cast would pass by."""
        like = fn(self.data.new_empty(0, dtype=self._model_dtype))
        if self._kernel_dtype(like) != self.layout.scale_dtype:
            packed = self._packed_like(unpack(self.packed), like, self.layout.activation_bits)
            self.hold(packed, self.multiply)
        self._model_dtype = like.dtype
        super()._apply(fn, recurse)
        prepare(self.packed)
        return self


class _Outline(Tensor):
    """A weight's shape, type and device, which models ask for, without its values."""

    matrix: Matrix

    def __getitem__(self, index: Any) -> Tensor:
        """Read one row, as Gemma 4 does for its padding token."""
        row, *rest = index if isinstance(index, tuple) else (index,)
        if type(row) is not int:
            return super().__getitem__(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"{self.matrix.name} has {len(self)} rows, and no row {row}.")
        return embedding(torch.tensor(row, device=self.device), self.matrix.packed)[tuple(rest)]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        name = next((arg.matrix.name for arg in args if isinstance(arg, cls)), "a module")
        raise ValueError(
            f"The weight of {name} is packed, and {operator} cannot read it as floats. If the "
            "model needs that, quantize it again with that module in --skip."
        )


class _PackedLayer(nn.Module):
    """Each kind also derives from the layer that it replaces, which is how PEFT knows it."""

    def __init__(self, matrix: Matrix) -> None:
        nn.Module.__init__(self)  # that layer's own would make a float weight
        self.matrix = matrix

    @property
    def weight(self) -> Tensor:
        w, device = self.matrix.layout, self.matrix.data.device
        outline = _Outline._make_wrapper_subclass(
            _Outline, (w.rows, w.columns), dtype=self.matrix.dtype, device=device
        )
        outline.matrix = self.matrix
        return outline


class PackedLinear(_PackedLayer, nn.Linear):  # type: ignore[override]
    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        super().__init__(matrix)
        self.out_features, self.in_features = matrix.layout.rows, matrix.layout.columns
        self.bias = bias  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.matrix, self.bias)


class PackedEmbedding(_PackedLayer, nn.Embedding):  # type: ignore[override]
    padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse = None, None, 2.0, False, False

    def __init__(self, matrix: Matrix, scale: Tensor | float | None) -> None:
        super().__init__(matrix)
        self.num_embeddings, self.embedding_dim = matrix.layout.rows, matrix.layout.columns
        is_tensor = isinstance(scale, Tensor)
        self.embed_scale = nn.Buffer(scale, persistent=False) if is_tensor else scale  # type: ignore[arg-type]

    def forward(self, ids: Tensor) -> Tensor:
        rows, scale = embedding(ids, self.matrix.packed).to(self.matrix.dtype), self.embed_scale
        if scale is None:
            return rows
        return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)


class PackedExperts(nn.Module):
    """Runs the chosen experts one by one, so they may have any formats and any activation.

    `rest` is transformers' module without its matrices, which leaves the biases and the gate.
    An expert's first matrix may come in parts, whose outputs lie side by side.
    """

    def __init__(self, rest: Any, ups: Sequence[Sequence[Matrix]], downs: Sequence[Matrix]) -> None:
        super().__init__()
        self.rest = rest
        self.ups: Any = nn.ModuleList(map(nn.ModuleList, ups))
        self.downs: Any = nn.ModuleList(downs)
        self.num_experts = len(downs)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ids, weights = top_k_index.flatten(), top_k_weights.flatten()
        counts = ids.bincount(minlength=self.num_experts).tolist()
        y = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert, routes in enumerate(ids.argsort(stable=True).split(counts)):
            if len(routes):
                tokens = routes // top_k_index.shape[-1]
                output = self._run(expert, hidden_states[tokens])
                y.index_add_(0, tokens, output.float() * weights[routes, None])
        return y.to(hidden_states.dtype)

    def _run(self, expert: int, x: Tensor) -> Tensor:
        rest = self.rest
        sums = torch.cat([_linear(x, part, None) for part in self.ups[expert]], dim=-1)
        if rest.has_bias:
            sums += (rest.gate_up_proj_bias if rest.has_gate else rest.up_proj_bias)[expert]
        hidden = rest._apply_gate(sums) if rest.has_gate else rest.act_fn(sums)
        bias = rest.down_proj_bias[expert] if rest.has_bias else None
        return _linear(hidden, self.downs[expert], bias)


class _LinearWithGradient(torch.autograd.Function):
    """The kernels have no gradient, and would cut an adapter off from the loss without a word."""

    @staticmethod
    def forward(context: Any, x: Tensor, packed: PackedMatrix) -> Tensor:
        context.packed = packed
        return linear(x, packed)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient @ dequantize(unpack(context.packed)), None


def _linear(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """Run a linear layer in the weights' type, as autocast may give activations another."""
    x = x.to(matrix.layout.scale_dtype)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        y = _LinearWithGradient.apply(x, matrix.packed)
    elif x.dtype == matrix.dtype and (bias is None or bias.dtype == x.dtype):
        return matrix.multiply(x, matrix.packed, bias)
    else:
        y = matrix.multiply(x, matrix.packed, None)
    return y.to(matrix.dtype) if bias is None else y.to(matrix.dtype) + bias
