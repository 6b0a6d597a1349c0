"""A gated MLP's activation becomes the epilogue of its first GEMM."""

import inspect
from itertools import permutations
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear

from blockq_kernels import reference
from blockq_kernels.epilogue import Epilogue
from blockq_kernels.ops.linear import can_gate, prepare
from vllm_blockq.serve.fusion import probe
from vllm_blockq.serve.layers.linear import BlockqLinearMethod
from vllm_blockq.serve.layers.packed import method_of, output_of
from vllm_blockq.serve.layers.split import is_split

NAME = "gated activations"

_EPILOGUES = [Epilogue(function) for function in ("silu", "gelu_tanh", "gelu")]
_TOLERANCE = 5e-5  # in float32, where the two GELUs differ by more


def candidates(model: nn.Module, engine: VllmConfig) -> list[nn.Module]:
    return [m for m in model.modules() if _projections(m) and not isinstance(m, AttentionLayerBase)]


def obstacle(engine: VllmConfig) -> None:
    """A shard has its own halves, so no parallelism is one."""


def fuse(mlp: nn.Module, model: nn.Module, engine: VllmConfig) -> bool:
    names = _projections(mlp)[0]
    up, down = map(mlp.get_submodule, names)
    method: Any = method_of(up)
    is_plain = (
        isinstance(method, BlockqLinearMethod)
        and can_gate(method.layout)
        and not hasattr(up, "input_columns")
        and not (getattr(up, "gather_output", False) and up.tp_size != 1)
        and len(inspect.signature(mlp.forward).parameters) == 1
        and probe.has_no_state_beside(mlp, up, down)
    )
    if not (is_plain and (epilogue := _epilogue_between(mlp, up, down))):
        return False
    prepare(method.matrix(up), method.layout.activation_bits, epilogue)
    vars(mlp).update(blockq_gate=(*names, epilogue.key), forward=MethodType(_forward, mlp))
    return True


def _projections(module: nn.Module) -> list[tuple[str, str]]:
    """The names of each two linear layers of which the second takes half what the first gives."""
    layers = [
        (name, layer)
        for name, layer in module.named_children()
        if isinstance(layer, LinearBase) and not isinstance(layer, QKVParallelLinear)
    ]
    return [
        (first, second)
        for (first, up), (second, down) in permutations(layers, 2)
        if (up.input_size, up.output_size) == (down.output_size, 2 * down.input_size)
        and not is_split(up)  # which has no GEMM that sees both halves
    ]


def _epilogue_between(mlp: nn.Module, up: Any, down: Any) -> Epilogue | None:
    widths = up.input_size, up.quant_method.layout.rows, down.output_size
    x, both, y = (
        probe.random_tokens(width, torch.float32, up.weight.device, seed)
        for seed, width in enumerate(widths)
    )
    match probe.run_stubbed(lambda: mlp.forward(x.clone()), {up: both, down: y}):
        case result, [(given,), (hidden,)] if probe.agree(given, x) and probe.agree(result, y):
            for each in _EPILOGUES:
                expected = reference.apply_epilogue(each, *both.chunk(2, 1))
                if probe.agree(hidden, expected, _TOLERANCE):
                    return each
    return None


def _forward(mlp: Any, *unnamed: Tensor, **named: Tensor) -> Tensor:
    (x,) = *unnamed, *named.values()
    first, second, epilogue = mlp.blockq_gate
    up, layout = getattr(mlp, first), getattr(mlp, first).quant_method.layout
    keys = layout.key, epilogue, layout.activation_bits
    hidden = torch.ops.blockq.linear.default(x.to(layout.scale_dtype), up.weight, up.bias, *keys)
    return output_of(getattr(mlp, second), hidden)
