"""vLLM's layers with random weights, built as its engine would build them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, MoERunner, RoutedExperts
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import materialize_layer
from vllm.v1.worker.workspace import init_workspace_manager

from benchmarks.common.models import W4A8
from blockq_kernels.format import Format
from blockq_kernels.layout import Layout
from vllm_blockq.activations import ActivationWidth
from vllm_blockq.serve import gpt_oss
from vllm_blockq.serve.config import BlockqConfig
from vllm_blockq.serve.layers.moe import BlockqExpertsMethod

MixtureShape = tuple[int, int, int, int]  # experts, top k, hidden size, width of an expert


@contextmanager
def one_gpu_engine_state(dtype: torch.dtype) -> Iterator[None]:
    with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        init_workspace_manager(torch.device("cuda"))
        torch.set_default_dtype(dtype)
        with torch.device("cuda"), torch.inference_mode():
            yield


def random_layer(kernel: str, layout: Layout) -> ReplicatedLinear:
    """A symmetric layer on one of vLLM's kernels, or an unquantized one for "float"."""
    config = None
    if kernel != "float":
        get_current_vllm_config().kernel_config.linear_backend = kernel
        config = _compressed_tensors(layout.format.bits, layout.format.block_size)
    layer = ReplicatedLinear(
        layout.columns, layout.rows, bias=False, quant_config=config, prefix="mlp.up_proj"
    )
    if config is None:
        layer.weight.data.normal_(std=0.02)
    else:
        layer.weight_packed.data.view(torch.uint8).random_()
        layer.weight_scale.data.uniform_(0.06, 0.12).div_(2**layout.format.bits)
        chosen = type(layer.scheme.kernel).__name__
        if kernel not in chosen.lower():
            raise RuntimeError(f"vLLM was asked for {kernel} and chose {chosen}")
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def random_w4a8_layer(layout: Layout) -> ReplicatedLinear:
    get_current_vllm_config().compilation_config.custom_ops = ["all"]  # nothing here is compiled
    config = get_quantization_config("compressed-tensors").from_config(W4A8)
    layer = ReplicatedLinear(
        layout.columns, layout.rows, bias=False, quant_config=config, prefix="mlp.up_proj"
    )
    _randomize(layer)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def random_mixture(
    kernel: str, shape: MixtureShape, format: Format, activation_bits: int = 16
) -> MoERunner:
    """A layer of experts with its routing, on "blockq", one of vLLM's kernels, or "float".

    In MXFP4 it is gpt-oss's, with biases and its activation.
    """
    engine, config, is_gpt_oss = get_current_vllm_config(), None, format.kind == "mxfp4"
    engine.compilation_config.custom_ops = ["all"]  # nothing here is compiled
    if kernel == "blockq":
        config = _LoneExperts()
        config.format, config.activation_bits = format, activation_bits
    elif kernel != "float":
        engine.kernel_config.moe_backend = kernel
        config = _compressed_tensors(format.bits, format.block_size)
        config = get_quantization_config("gpt_oss_mxfp4")() if is_gpt_oss else config
    number = len(engine.compilation_config.static_forward_context)  # names must be unique
    more = {"has_bias": True, "activation": "swigluoai"} if is_gpt_oss else {}
    layer = FusedMoEFactory(
        *shape, quant_config=config, prefix=f"model.layers.{number}.mlp.experts", **more
    )
    experts = layer.routed_experts
    if kernel == "blockq":
        materialize_layer(experts, get_layerwise_info(experts))
    elif kernel != "float":
        method = experts.quant_method
        chosen = (method.mxfp4_backend if is_gpt_oss else method.wna16_backend).name
        if kernel != chosen.lower():
            raise RuntimeError(f"vLLM was asked for {kernel} and chose {chosen}")
    _randomize(experts)
    experts.quant_method.process_weights_after_loading(experts)
    return layer


class _LoneExperts(BlockqConfig):
    """blockq for a layer that has no model around it."""

    format: Format
    activation_bits: int

    def get_quant_method(self, layer: RoutedExperts, prefix: str) -> BlockqExpertsMethod:
        if self.format.kind == "mxfp4":
            gpt_oss.make_plain(layer, None)
        width = ActivationWidth(prefix, self.activation_bits)
        return BlockqExpertsMethod(layer, (self.format, self.format), width, dummy=True)


def _randomize(layer: torch.nn.Module) -> None:
    for name, weight in layer.named_parameters():
        if weight.dtype == torch.uint8 and "scale" in name:
            weight.data.random_(118, 122)  # powers of two, as E8M0
        elif "packed" in name or weight.dtype == torch.uint8:
            weight.data.view(torch.uint8).random_(0, 256)
        elif weight.is_floating_point() and "shape" not in name:
            weight.data.uniform_(0.002 if "scale" in name else -0.02, 0.02)


def _compressed_tensors(bits: int, block_size: int) -> QuantizationConfig:
    weights = {"type": "int", "symmetric": True, "strategy": "group"}
    weights |= {"num_bits": bits, "group_size": block_size}
    group = {"targets": ["Linear"], "weights": weights}
    return get_quantization_config("compressed-tensors").from_config(
        {"format": "pack-quantized", "config_groups": {"all": group}}
    )
