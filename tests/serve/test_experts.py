"""Loading mixtures of experts: what they hold, the patterns, and broken checkpoints."""

import re

import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod

from blockq_kernels.format import Format
from support.inspection import DEVICE, float_matrices, held_experts, rounded, weight_bytes
from support.matrices import randn
from support.tiny_models import EXPERTS, read_tensors, save_tiny, store, tiny_model, write_tensors
from vllm_blockq.serve.layers import moe

LAYER = "model.layers.1.mlp.experts"


def save(folder, family="qwen3_moe", fused=False, **settings):
    """Returns the stacks of gate and up matrices, and of down matrices, for each layer."""
    model = tiny_model(family, **settings)
    model.save_pretrained(folder, save_original_format=not fused)
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    return [(layer.gate_up_proj, layer.down_proj) for layer in layers]


def expert_layers(model):
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def assert_holds(layer, stacks, formats):
    for held, stored, format in zip(held_experts(layer), stacks, formats, strict=True):
        assert torch.equal(held, rounded(stored.to(held.dtype), **format))


@pytest.mark.parametrize(
    ("family", "fused", "arguments", "format"),
    [
        ("qwen3_moe", False, {}, {}),
        ("qwen3_moe", True, {"dtype": "float16"}, {"bits": 8, "symmetric": True}),
        ("qwen3_moe", False, {"model_impl": "transformers"}, {"bits": 2, "block_size": 16}),
        ("qwen2_moe", False, {}, {"symmetric": True}),
        ("mixtral", False, {}, {"block_size": 128}),
        ("mixtral", False, {"model_impl": "transformers"}, {}),
        ("granitemoe", False, {}, {}),
        ("granitemoe", True, {}, {}),
    ],
)
def test_each_expert_is_its_stored_weight_quantized(
    load, tmp_path, family, fused, arguments, format
):
    stored = save(tmp_path, family, fused)
    model = load(tmp_path, format, **arguments)
    for layer, stacks in zip(expert_layers(model), stored, strict=True):
        assert_holds(layer, stacks, [format, format])
    assert all(name.endswith("gate.weight") for name in float_matrices(model))


def test_experts_of_an_odd_width_are_quantized_in_several_runs(load, tmp_path, monkeypatch):
    monkeypatch.setattr(moe, "RUN_WEIGHTS", 4 * 2 * 37 * 128)
    stored = save(tmp_path, moe_intermediate_size=37)
    assert_holds(expert_layers(load(tmp_path))[1], stored[1], [{}, {}])


def test_summary_counts_the_experts(load, tmp_path, log):
    model = load(save_tiny(tmp_path, "qwen3_moe"))
    before = weight_bytes(tiny_model("qwen3_moe"))
    assert [line for line in log.messages if line.startswith("blockq: weights")] == [
        f"blockq: weights take {weight_bytes(model) / 1e6:.1f} MB, down from {before / 1e6:.1f} "
        "MB. Quantized linear layers: 4, experts: 12, tables: 1 (embedding and head tied); 28 at "
        "4 bits in blocks of 32, with zero points; 1 at 4 bits in blocks of 32, symmetric, with a "
        "correction of rank 8. Matrices left in float: 2."
    ]


def test_dummy_experts_are_small_and_random(load, tmp_path):
    options = {"overrides": {"*.experts.*.down_proj": {"bits": 8}}}
    model = load(save_tiny(tmp_path, "qwen3_moe"), options, load_format="dummy")
    assert len(expert_layers(model)) == 2
    for layer in expert_layers(model):
        assert layer.quant_method.down_format.bits == 8
        for stack in held_experts(layer):
            assert 4e-4 < stack.float().std() < 8e-4


@pytest.mark.parametrize(
    ("family", "fused", "down"),
    [
        ("qwen3_moe", False, "*.experts.*.down_proj"),
        ("qwen3_moe", True, "*.experts.down_proj"),
        ("mixtral", False, "*.block_sparse_moe.experts.*.w2"),
        ("granitemoe", False, "*.output_linear"),
    ],
)
def test_override_goes_by_the_names_of_the_checkpoint(load, tmp_path, family, fused, down):
    stored = save(tmp_path, family, fused)
    layer = expert_layers(load(tmp_path, {"overrides": {down: {"bits": 8}}}))[1]
    assert layer.quant_method.down_format == Format(8, 32, False)
    assert_holds(layer, stored[1], [{}, {"bits": 8}])


def test_skipped_layer_stays_float(load, tmp_path, monkeypatch):
    # vLLM would reorder the floats for a kernel of its own, which some builds lack.
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)
    stored = save(tmp_path)
    first, second = expert_layers(load(tmp_path, {"skip": [f"{LAYER}.*"]}))
    assert_holds(first, stored[0], [{}, {}])
    assert torch.equal(second.w13_weight.cpu(), stored[1][0])
    assert torch.equal(second.w2_weight.cpu(), stored[1][1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["*.experts.3.*"]}, r"split a layer of experts.*\.3\.gate_proj gets float"),
        ({"skip": ["*.down_proj"]}, r"split a layer of experts.*down_proj gets float"),
        ({"overrides": {"*.up_proj": {"bits": 8}}}, r"split a layer.*up_proj gets 8 bits"),
        ({"overrides": {"*.mlp.gate": {"bits": 8}}}, "matches no quantized module"),
    ],
)
def test_pattern_that_cannot_be_honoured(load, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load(save_tiny(tmp_path, "qwen3_moe"), options)


@pytest.mark.parametrize(
    ("fused", "tensor", "named"),
    [
        (False, f"{LAYER}.2.gate_proj.weight", None),
        (False, f"{LAYER}.{EXPERTS - 1}.up_proj.weight", None),
        (False, f"{LAYER}.0.down_proj.weight", None),
        (False, "model.layers.1.mlp.gate.weight", None),
        (True, f"{LAYER}.down_proj", f"down_proj.weight of every expert in {LAYER}"),
    ],
)
def test_missing_tensor(load, tmp_path, fused, tensor, named):
    save(tmp_path, fused=fused)
    stored = read_tensors(tmp_path)
    del stored[tensor]
    write_tensors(tmp_path, stored)
    with pytest.raises(ValueError, match=re.escape(f"is missing {named or tensor}. Check")):
        load(tmp_path)


def test_missing_tensor_of_a_skipped_layer(load, tmp_path):
    stored = read_tensors(save_tiny(tmp_path, "qwen3_moe"))
    del stored[f"{LAYER}.2.down_proj.weight"]
    write_tensors(tmp_path, stored)
    with pytest.raises(ValueError, match=f"is missing part of {LAYER}"):
        load(tmp_path, {"skip": [f"{LAYER}.*"]})


def test_expert_that_is_not_finite(load, tmp_path):
    stored = read_tensors(save_tiny(tmp_path, "qwen3_moe"))
    stored[f"{LAYER}.4.up_proj.weight"][-1, -1] = torch.nan
    write_tensors(tmp_path, stored)
    with pytest.raises(ValueError, match=f"NaN or infinity in {LAYER}.4.up_proj.weight. Repair"):
        load(tmp_path)


@pytest.mark.parametrize("options", [{}, {"skip": ["*.experts.*"]}], ids=["packed", "skipped"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])  # the second hands them out itself
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("0.down_proj.bias", [128]),
        ("8.up_proj.weight", [96, 128]),
        ("0.down_proj.input_scale", [1]),
    ],
)
def test_tensor_that_the_model_has_no_place_for(load, tmp_path, family, options, name, shape):
    stored = read_tensors(save_tiny(tmp_path, family, tied=False))
    write_tensors(tmp_path, stored | {f"{LAYER}.{name}": torch.ones(shape)})
    with pytest.raises(ValueError, match=f"stores {LAYER}.{name}, and the model has no place"):
        load(tmp_path, options)


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
@pytest.mark.parametrize("is_stored", [False, True], ids=["float", "stored"])
def test_router_bias_that_is_missing_or_not_finite(load, tmp_path, is_stored, implementation):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    folder = save_tiny(tmp_path / "model", "deepseek_v3", tied=False)
    folder = store(folder) if is_stored else folder
    tensors = read_tensors(folder)
    tensors[name][3] = torch.nan
    write_tensors(folder, tensors)
    with pytest.raises(ValueError, match=r"NaN or infinity in .*e_score_correction_bias"):
        load(folder, model_impl=implementation)
    del tensors[name]
    write_tensors(folder, tensors)
    with pytest.raises(ValueError, match=r"is missing .*e_score_correction_bias"):
        load(folder, model_impl=implementation)


@pytest.mark.parametrize(
    ("family", "implementation", "activation"),
    [
        ("mixtral", "auto", "gelu"),
        ("granitemoe", "auto", "gelu_pytorch_tanh"),
        ("flex_olmo", "auto", "gelu_new"),
        ("qwen3_moe", "transformers", "gelu"),
    ],
)
def test_experts_run_the_activation_of_the_config(
    load, tmp_path, family, implementation, activation
):
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": 2} if family == "flex_olmo" else {}
    original = tiny_model(family, hidden_act=activation, **sizes)
    original.save_pretrained(tmp_path)
    layer = expert_layers(load(tmp_path, dtype="float16", model_impl=implementation))[0]
    theirs = next(m for name, m in original.named_modules() if name.endswith(".experts")).float()
    theirs.to(DEVICE).gate_up_proj.data, theirs.down_proj.data = (
        stack.float() for stack in held_experts(layer)
    )
    theirs.config._experts_implementation = "eager"
    x = randn(19, 128, dtype=torch.float16, device=DEVICE)
    weights, ids = randn(19, EXPERTS, device=DEVICE, seed=1).softmax(-1).topk(2)
    exact = theirs(x.float(), ids, weights)
    y = layer.quant_method.apply(layer, x, weights, ids.int(), None, None)
    # Float16 rounds the activation and the result, each to one part in 2**11.
    torch.testing.assert_close(y.float(), exact, rtol=2**-9, atol=2**-9 * exact.std().item())


def test_skipped_experts_get_the_activation_too(load, tmp_path, monkeypatch):
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)
    model = load(save_tiny(tmp_path, "mixtral", hidden_act="gelu"), {"skip": ["*.experts.*"]})
    assert [layer.activation.value for layer in expert_layers(model)] == ["gelu"] * 2


@pytest.mark.parametrize("options", [{}, {"skip": ["*.experts.*"]}], ids=["packed", "skipped"])
def test_activation_that_vllm_would_replace_is_refused(load, tmp_path, options):
    with pytest.raises(ValueError, match="gives hidden_act as relu, and vLLM would compute silu"):
        load(save_tiny(tmp_path, "mixtral", hidden_act="relu"), options)


def test_gate_that_the_transformers_backend_would_replace_is_refused(load, tmp_path, monkeypatch):
    def clamped(self, both):
        gate, up = both.chunk(2, -1)
        return self.act_fn(gate) * up.clamp(-7, 7)

    monkeypatch.setattr(Qwen3MoeExperts, "_apply_gate", clamped)
    with pytest.raises(ValueError, match="Qwen3MoeExperts has an activation of its own"):
        load(save_tiny(tmp_path, "qwen3_moe"), model_impl="transformers")


def test_gpt_oss_is_refused_on_the_backend(load, tmp_path):
    save_tiny(tmp_path, "gpt_oss", tied=False, num_local_experts=4, num_experts_per_tok=2)
    with pytest.raises(
        ValueError, match=r"cannot quantize model.layers.0.mlp.experts.gate_up_proj"
    ):
        load(tmp_path, model_impl="transformers")
