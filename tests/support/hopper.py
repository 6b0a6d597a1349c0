"""Fuse a model as on Hopper, and run it on the CPU, with the new kernels on the emulator."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.router import router_factory

from emulator import emulated
from support.matrices import CARDS
from vllm_blockq.serve import fusion
from vllm_blockq.serve.fusion import rope_attention, routers

BLOCK_SIZE = 4


@contextmanager
def as_on_hopper():
    def on_the_emulator(launcher):
        def launch(*arguments):
            with emulated(CARDS["sm_90a"]):
                return launcher(*arguments)

        return launch

    hopper = SimpleNamespace(is_device_capability=lambda n: n == 90, is_cpu=lambda: False)
    replacements = [(fusion, "current_platform", hopper)]
    if not torch.cuda.is_available():
        replacements += [
            (router_factory, "current_platform", hopper),
            (rope_attention, "BACKENDS", ("CPUAttentionBackendImpl",)),
            (rope_attention, "rope", on_the_emulator(rope_attention.rope)),
            (routers, "route", on_the_emulator(routers.route)),
        ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement, create=True))
        yield


def run_prompt(model, config, tokens, **context):
    """One sequence's last hidden states. Its slots run backwards through a cache like a GPU's."""
    device, dtype = next(model.parameters()).device, config.model_config.dtype
    slots = torch.arange(tokens, device=device).flip(0) + 3
    places = slots // BLOCK_SIZE, slice(None), slots % BLOCK_SIZE

    def write(layer, keys, values, pages, _):
        pages[places] = torch.cat([keys, values], -1)

    def attend(layer, queries, _, __, pages, metadata, output, **___):
        heads = (each.transpose(0, 1).float() for each in (queries, *pages[places].chunk(2, -1)))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return output.copy_(mixed.transpose(0, 1))

    layers = [layer for layer in model.modules() if isinstance(layer, Attention)]
    for layer in layers:
        shape = tokens, layer.num_kv_heads, BLOCK_SIZE, 2 * layer.head_size
        layer.kv_cache = torch.zeros(shape, dtype=dtype, device=device)
        layer.impl.do_kv_cache_update, layer.impl.forward = write, attend
    slot_mapping = {layer.layer_name: slots for layer in layers}
    with set_forward_context(None, config, slot_mapping=slot_mapping, **context):
        positions = torch.arange(tokens, device=device)
        return model(positions + 5, positions * 3).float()
