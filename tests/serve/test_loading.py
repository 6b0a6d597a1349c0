"""What a loaded model holds."""

import gc
import math
import weakref
from dataclasses import replace

import pytest
import torch
from torch.nn.modules import module as torch_module
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from blockq_kernels import dequantize
from support.inspection import (
    DEVICE,
    float_matrices,
    held_weight,
    packed_layers,
    quantized,
    rounded,
    weight_bytes,
)
from support.tiny_models import (
    REAL_MODEL,
    VOCABULARY,
    read_tensors,
    save_llama_1b_config,
    save_tiny,
    write_tensors,
)
from vllm_blockq.serve.layers.packed import PackedMethod

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def stored_weight(stored, layer_name):
    parent, dot, leaf = layer_name.rpartition(".")
    weight = torch.cat([stored[f"{parent}{dot}{part}.weight"] for part in FUSED.get(leaf, [leaf])])
    return weight.T.contiguous() if leaf.startswith("c_") else weight  # GPT-2's Conv1D


@pytest.mark.parametrize(
    ("family", "implementation", "dtype", "floats"),
    [
        ("llama", "auto", "bfloat16", []),
        ("llama", "transformers", "float16", []),
        ("qwen2", "auto", "bfloat16", []),
        ("qwen3", "auto", "float16", []),
        ("phi", "auto", "bfloat16", []),
        ("gpt2", "auto", "bfloat16", ["transformer.wpe.weight"]),
    ],
)
def test_each_matrix_is_its_stored_weight_quantized(
    load, tmp_path, family, implementation, dtype, floats
):
    model = load(save_tiny(tmp_path, family, tied=False), model_impl=implementation, dtype=dtype)
    stored, layers = read_tensors(tmp_path), packed_layers(model)
    assert float_matrices(model) == floats
    assert len(layers) == 2 * 4 + 2
    for name, layer in layers.items():
        weight = stored_weight(stored, name).to(getattr(torch, dtype))
        expected = rounded(weight, is_head=name == "lm_head")
        assert torch.equal(held_weight(layer)[: len(expected)], expected), name


def test_layers_add_their_bias_and_compile_whole(load, tmp_path):
    model = load(save_tiny(tmp_path, "phi", tied=False))
    stored = {name: tensor.to(DEVICE) for name, tensor in read_tensors(tmp_path).items()}
    layer = model.get_submodule("model.layers.0.mlp.fc1")
    ids = torch.tensor([0, 7, VOCABULARY - 1], device=DEVICE)

    def run(ids):
        x = model.embed_input_ids(ids)
        return x, layer(x), model.compute_logits(x)

    x, *outputs = torch.compile(run, fullgraph=True, backend="aot_eager")(ids)
    assert torch.equal(x, rounded(stored["model.embed_tokens.weight"])[ids])
    for name, y in zip(["model.layers.0.mlp.fc1", "lm_head"], outputs, strict=True):
        matrix = quantized(stored[f"{name}.weight"], is_head=name == "lm_head")
        weight = dequantize(replace(matrix, correction=None)).float()
        if correction := matrix.correction:
            weight += correction.left.float() @ correction.right.float() + correction.mean
        exact = x.float() @ weight.T + stored[f"{name}.bias"]
        torch.testing.assert_close(y.float(), exact, rtol=2**-7, atol=2**-9)


def test_real_model_is_packed_whole_within_85_mb(load, log):
    model = load(REAL_MODEL)
    assert len(packed_layers(model)) == 30 * 4 + 2
    assert float_matrices(model) == []
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert weight_bytes(model) <= 85e6
    assert [line for line in log.messages if line.startswith("blockq: weights")] == [
        f"blockq: weights take {weight_bytes(model) / 1e6:.1f} MB, down from 269.0 MB. "
        "Quantized linear layers: 120, tables: 1 (embedding and head tied); 120 at 4 bits in "
        "blocks of 32, with zero points; 1 at 4 bits in blocks of 32, symmetric, with a correction "
        "of rank 8. Matrices left in float: 0."
    ]


@pytest.mark.parametrize("tied", [True, False])
def test_dummy_weights_are_small_and_random(load, tmp_path, tied):
    model = load(save_tiny(tmp_path, "qwen2", tied), load_format="dummy", dtype="float16")
    assert len(packed_layers(model)) == 2 * 4 + 2
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    for name, layer in packed_layers(model).items():
        assert 4e-4 < held_weight(layer)[:VOCABULARY].float().std() < 8e-4, name


@pytest.mark.parametrize("content", ["", "version 1 of a pointer"])
@pytest.mark.parametrize(("file", "load_format"), [("model", "dummy"), ("._model", "auto")])
def test_unused_file_that_holds_no_tensors_is_ignored(load, tmp_path, file, load_format, content):
    """As Git LFS and macOS leave them. vLLM itself looks into every file of a tied model."""
    (save_tiny(tmp_path, tied=False) / f"{file}.safetensors").write_text(content)
    assert len(packed_layers(load(tmp_path, load_format=load_format))) == 2 * 4 + 2


def test_llama_1b_shape_is_laid_out_within_its_bytes(load, configure, tmp_path):
    load(save_tiny(tmp_path / "tiny"))  # for the process group
    config = configure(save_llama_1b_config(tmp_path))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
    packed = {
        layer.weight: math.prod(layer.quant_method.layout.shape)
        for layer in model.modules()
        if isinstance(getattr(layer, "quant_method", None), PackedMethod)
    }
    assert sum(weight.numel() for weight in model.parameters()) == 1_235_814_400
    assert sum(packed.get(weight, weight.nbytes) for weight in model.parameters()) <= 0.70 * 2**30


@pytest.mark.gpu
def test_float_model_is_never_whole_on_the_gpu(load, tmp_path):
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    model = load(save_llama_1b_config(tmp_path), load_format="dummy")
    peak = torch.cuda.max_memory_allocated() - start
    print(f"peak {peak / 2**30:.3f} GiB, weights {weight_bytes(model) / 2**30:.3f} GiB")
    float_bytes = 2 * 1_235_814_400
    assert peak < 0.6 * float_bytes


def test_model_that_does_not_ask_for_blockq_is_unchanged(load, tmp_path, log):
    load(save_tiny(tmp_path, "gemma2"))
    log.clear()
    model = load(tmp_path, quantization=None)
    table = read_tensors(tmp_path)["model.embed_tokens.weight"]
    assert torch.equal(model.model.embed_tokens.weight[:VOCABULARY].cpu(), table)
    assert not packed_layers(model)
    assert not any(record.name == "vllm.blockq" for record in log.records)


def collect_garbage():
    while gc.collect():  # vLLM's tables of layers let go only after a first pass
        pass


def test_loading_leaves_no_hook_behind(load, tmp_path):
    collect_garbage()
    hooks = set(torch_module._global_module_registration_hooks)
    model = load(save_tiny(tmp_path))
    assert packed_layers(model)
    assert set(torch_module._global_module_registration_hooks) == hooks


@pytest.mark.parametrize(
    "tensor",
    ["model.embed_tokens.weight", "model.layers.1.self_attn.k_proj.weight", "model.norm.weight"],
)
def test_failed_load_leaves_no_hook_and_no_model_behind(load, tmp_path, tensor):
    stored = read_tensors(save_tiny(tmp_path))
    stored[tensor].fill_(torch.nan)
    write_tensors(tmp_path, stored)
    built = weakref.WeakSet()
    with (
        torch_module.register_module_module_registration_hook(lambda parent, *_: built.add(parent)),
        pytest.raises(ValueError, match="NaN or infinity"),
    ):
        load(tmp_path)
    collect_garbage()
    assert not torch_module._global_module_registration_hooks
    assert not list(built)
