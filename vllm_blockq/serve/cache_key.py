"""vLLM's compile cache is keyed on a model's config, and a compiled graph holds its layouts."""

import hashlib
from importlib.metadata import version

from torch import nn
from vllm.config import ModelConfig, VllmConfig

from vllm_blockq.serve.layers.packed import PackedMethod, method_of


def record_layouts(model: nn.Module, config: ModelConfig, fusions: str) -> None:
    """Put a loaded model's layouts into its config: tensors can differ under one config.json."""
    layouts = [(name, _layouts_of(layer)) for name, layer in model.named_modules()]
    shapes = [(name, weight.shape) for name, weight in model.named_parameters()]
    facts = version("vllm-blockq"), layouts, shapes, fusions
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    # The language model inside a multimodal one is compiled under its own copy of the config.
    engines = (vars(module).get("vllm_config") for module in model.modules())
    for each in (config, *(e.model_config for e in engines if isinstance(e, VllmConfig))):
        each.hf_config.blockq_cache_key = key


def _layouts_of(layer: nn.Module) -> object:
    if isinstance(method := method_of(layer), PackedMethod):
        return [matrix.layout for matrix in method.matrices(layer)]
    return getattr(method, "layout", None)  # of experts
