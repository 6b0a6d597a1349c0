"""vLLM's own linear layers with random weights, built as its engine would build them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.v1.worker.workspace import init_workspace_manager

from blockq_kernels.layout import Layout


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
        weights = {"type": "int", "symmetric": True, "strategy": "group"}
        weights |= {"num_bits": layout.bits, "group_size": layout.block_size}
        group = {"targets": ["Linear"], "weights": weights}
        config = get_quantization_config("compressed-tensors").from_config(
            {"format": "pack-quantized", "config_groups": {"all": group}}
        )
    layer = ReplicatedLinear(
        layout.columns, layout.rows, bias=False, quant_config=config, prefix="mlp.up_proj"
    )
    if config is None:
        layer.weight.data.normal_(std=0.02)
    else:
        layer.weight_packed.data.view(torch.uint8).random_()
        layer.weight_scale.data.uniform_(0.06, 0.12).div_(2**layout.bits)
        chosen = type(layer.scheme.kernel).__name__
        if kernel not in chosen.lower():
            raise RuntimeError(f"vLLM was asked for {kernel} and chose {chosen}")
    layer.quant_method.process_weights_after_loading(layer)
    return layer
