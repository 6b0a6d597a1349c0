"""A pass over vLLM's compiled graph that joins each residual sum and norm to the GEMMs around it.

Each of our kernels fetches its weights while the one before still runs, which a compiled kernel
between two of them would prevent.

The nodes are edited by hand. A replacement pattern, Inductor's or vLLM's, matches a string argument
only as a constant, so it would take one for each layout key and each count of views around a GEMM.
"""

import inspect
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationConfig

from blockq_kernels.epilogue import IDENTITY
from blockq_kernels.layout import Layout
from blockq_kernels.ops.add_norm import add_norm
from blockq_kernels.ops.linear_norm_linear import can_share_norm, linear_norm_linear
from blockq_kernels.ops.norm_linear import can_take_codes, norm_linear

aten = torch.ops.aten

_HOOK = "post_grad_custom_post_pass"
_LINEAR = torch.ops.blockq.linear.default
_LINEAR_ARGUMENTS = [argument.name for argument in _LINEAR._schema.arguments]
_VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_HALF_TYPES = (torch.bfloat16, torch.float16)


def install(config: CompilationConfig) -> None:
    """Add the pass to an engine, after the user's own if there is one."""
    if not is_installed(config):
        earlier = config.inductor_compile_config.get(_HOOK)
        config.inductor_compile_config[_HOOK] = FusionPass(earlier)


def is_installed(config: CompilationConfig) -> bool:
    return isinstance(config.inductor_compile_config.get(_HOOK), FusionPass)


class FusionPass(InductorPass):
    def __init__(self, earlier: InductorPass | None = None) -> None:
        self.earlier = earlier

    def uuid(self) -> str:
        own = self.hash_source(inspect.getsource(sys.modules[__name__]))
        return own + (self.earlier.uuid() if self.earlier else "")

    def __call__(self, graph: fx.Graph) -> None:
        if self.earlier and self.earlier.is_applicable_for_range(get_pass_context().compile_range):
            self.earlier(graph)
        for node in list(graph.nodes):
            if node.target == torch.ops.vllm_ir.fused_add_rms_norm.default:
                _take_over_fused_norm(node, *node.args, **node.kwargs)
            elif node.target == torch.ops.vllm_ir.rms_norm.default:
                _take_over_sum_and_norm(node, *node.args, **node.kwargs)
        for gemm in graph.find_nodes(op="call_function", target=_LINEAR):
            _join_to_norm(gemm, **_arguments(gemm))


def _take_over_fused_norm(
    norm: fx.Node, x: Any, residual: Any, weight: Any, epsilon: float, variance_size: Any = None
) -> None:
    if variance_size is None and _suits_our_norm(norm, x, residual, weight):
        norm.target, norm.args, norm.kwargs = add_norm, (x, residual, weight, epsilon), {}
        _describe(norm, norm.meta["val"])


def _take_over_sum_and_norm(
    norm: fx.Node, total: Any, weight: Any, epsilon: float, variance_size: Any = None
) -> None:
    """Replace a sum and its norm, which vLLM's Transformers backend leaves as two steps."""
    if total.target != aten.add.Tensor or total.kwargs or variance_size is not None:
        return
    if not _suits_our_norm(norm, total.args[0], total.args[1], weight):
        return
    graph = norm.graph
    with graph.inserting_before(total):
        ours = graph.call_function(add_norm, (*total.args, weight, epsilon))
        _describe(ours, (norm.meta["val"], total.meta["val"]))
        outputs = [graph.call_function(operator.getitem, (ours, index)) for index in range(2)]
    for old, new in zip((norm, total), outputs, strict=True):
        _describe(new, old.meta["val"])
        old.replace_all_uses_with(new)
        graph.erase_node(old)


def _suits_our_norm(norm: fx.Node, x: Any, residual: Any, weight: Any) -> bool:
    if not all(isinstance(node, fx.Node) for node in (x, residual, weight)):
        return False
    sources = [_through_views(node)[-1] for node in (x, residual)]
    is_beside_a_gemm = any(node.target == _LINEAR for node in (*sources, *_readers(norm)))
    # The compiler would fold such a step, Granite's scaling for one, into its own norm.
    # A value that others read too is stored anyway.
    follows_arithmetic = any(
        getattr(s.target, "namespace", None) == "aten" and len(s.users) == 1 for s in sources
    )
    first, *others = (node.meta["val"] for node in (x, residual, weight))
    return (
        is_beside_a_gemm
        and not follows_arithmetic
        and weight.op == "placeholder"  # the kernel reads it ahead of its PDL wait
        and all(other.dtype == first.dtype in _HALF_TYPES for other in others)
        and statically_known_true(sym_eq(_shape(x), _shape(residual)))
        and _shape(x)[-1:] == _shape(weight)
        and _shape(weight)[0] % 8 == 0
    )


def _join_to_norm(
    gemm: fx.Node, x: Any, data: Any, bias: Any, layout: str, epilogue: str, activation_bits: int
) -> None:
    """Join a GEMM to the norm that it alone reads, and if it can, to the GEMM before that too."""
    *views, normed = _through_views(x)
    if normed.target != operator.getitem or not _has_own_width(gemm):
        return
    norm, index = normed.args
    if norm.target != add_norm or index != 0 or len(norm.args) != 4:
        return
    is_only_reader = all(user is normed or user.args[1] == 1 for user in norm.users)
    if not (is_only_reader and _leads_to_one([*views, normed])):
        return
    if not all(node < norm for node in (data, bias) if node):
        return
    first, second, *gain = norm.args
    layer, spent = (data, bias, layout, epilogue), []
    for addend, residual in ((first, second), (second, first)):
        if _can_start_norm(spent := _through_views(addend), Layout.from_key(layout)):
            before = [_arguments(spent[-1])[name] for name in _LINEAR_ARGUMENTS[:4]]
            norm.target, norm.args = linear_norm_linear, (*before, residual, *gain, *layer)
            break
    else:
        if not can_take_codes(Layout.from_key(layout)):
            return
        norm.target, norm.args, spent = norm_linear, (*norm.args, *layer), []
    _resize(normed, views, _shape(gemm)[-1])
    _describe(norm, (normed.meta["val"], norm.meta["val"][1]))
    gemm.replace_all_uses_with(x)
    for node in (gemm, *spent):
        gemm.graph.erase_node(node)


def _can_start_norm(chain: list[Any], reader: Layout) -> bool:
    """Whether views lead back to a GEMM whose epilogue can take the sum."""
    gemm = chain[-1]
    if gemm.target != _LINEAR or not (_leads_to_one(chain) and _has_own_width(gemm)):
        return False
    arguments = _arguments(gemm)
    is_plain = arguments["epilogue"] == IDENTITY.key
    return is_plain and can_share_norm(Layout.from_key(arguments["layout"]), reader)


def _has_own_width(gemm: fx.Node) -> bool:
    """A joined operator takes the activations' width from the layout."""
    bits: int = _arguments(gemm)["activation_bits"]
    return bits == Layout.from_key(_arguments(gemm)["layout"]).activation_bits


def _leads_to_one(chain: list[Any]) -> bool:
    """Whether a value and its views have one reader each, and all keep a token in a row."""
    return all(len(node.users) == 1 and _shape(node)[-1] == _shape(chain[0])[-1] for node in chain)


def _arguments(gemm: fx.Node) -> dict[str, Any]:
    return dict(zip(_LINEAR_ARGUMENTS, gemm.args, strict=False)) | gemm.kwargs


def _resize(source: fx.Node, views: list[Any], width: int) -> None:
    """Give a node and its views another last axis."""
    for node in (source, *views):
        _describe(node, node.meta["val"].new_empty(*_shape(node)[:-1], width))
    for view in views:
        view.update_arg(1, [*view.args[1][:-1], width])


def _through_views(node: Any) -> list[Any]:
    """A node, and those that it is a view of."""
    return [node, *_through_views(node.args[0])] if node.target in _VIEWS else [node]


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if user.target in (operator.getitem, *_VIEWS) else [user]


def _describe(node: fx.Node, value: Any) -> None:
    """Reset a node's metadata, where Inductor keeps the old arguments to check new ones by."""
    node.meta = {"val": value}


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)
