"""Fusion: taking out, on SM90, the small kernels that stand between a layer's GEMMs.

What lies within one module is fused by giving that module another `forward`, with or without a
compiler. Only a graph shows what crosses modules, so `graph_pass.py` does that where there is one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform

from vllm_blockq.serve.fusion import (
    attention,
    gates,
    graph_pass,
    narrow,
    norms,
    rope_attention,
    routers,
)
from vllm_blockq.serve.layers.split import is_split


class Outcome(NamedTuple):
    name: str
    fused: int
    unfused: int
    reason: str


def prepare(engine: VllmConfig) -> None:
    """Set up the compiler, before the model is built."""
    # Its other modes would call a pass without the context in which ours looks for the user's.
    if not _obstacle(engine) and engine.compilation_config.mode == CompilationMode.VLLM_COMPILE:
        graph_pass.install(engine.compilation_config)
        rope_attention.split_graphs_at_it(engine.compilation_config)


def fuse(model: nn.Module, engine: VllmConfig) -> str:
    """Fuse a loaded model's modules, and say what was done."""
    if obstacle := _obstacle(engine):
        return f"blockq: nothing is fused, as {obstacle}."
    outcomes = list(_fuse_each(model, engine))
    fused = ", ".join(f"{each.name} ({each.fused})" for each in outcomes if each.fused)
    unfused = ", ".join(f"{o.name} ({o.unfused}, {o.reason})" for o in outcomes if o.unfused)
    return f"blockq: fused: {fused or 'nothing'}." + (f" Unfused: {unfused}." if unfused else "")


def _obstacle(engine: VllmConfig) -> str | None:
    if not engine.quant_config.options.fusion:
        return "the option fusion is false"
    # Elsewhere cuBLAS takes long prompts, and has no epilogue.
    return None if current_platform.is_device_capability(90) else "that needs an SM90 GPU"


def _fuse_each(model: nn.Module, engine: VllmConfig) -> Iterator[Outcome]:
    for kind in (norms, gates, attention, routers, narrow):
        modules = kind.candidates(model, engine)
        # vLLM wraps linear layers for their adapters after loading, and fusions would pass them by.
        has_adapters = engine.lora_config is not None and kind is not norms
        reason = "under LoRA" if has_adapters else kind.obstacle(engine)
        fused = 0 if reason else sum(kind.fuse(module, model, engine) for module in modules)
        yield Outcome(kind.NAME, fused, len(modules) - fused, reason or "of another form")
    splits = sum(map(is_split, model.modules()))
    yield Outcome("layers split by format", 0, splits, "whose GEMMs take in no norm or gate")
