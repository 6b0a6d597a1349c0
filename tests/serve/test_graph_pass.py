"""The graph pass, on graphs that Inductor's own tracer makes of vLLM's own layers."""

import json
import re
from unittest.mock import patch

import pytest
import torch
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves
from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
from vllm.config import CompilationConfig
from vllm.config.utils import Range

from blockq_kernels import PackedMatrix, linear, pack
from engine.checks import ROOT, run_python
from support.matrices import randn, random_matrix
from support.tiny_models import SPLIT, save_tiny, store
from vllm_blockq.serve.fusion import graph_pass

NORM = torch.ops.vllm_ir.fused_add_rms_norm.default
LONE_NORM = torch.ops.vllm_ir.rms_norm.default


def assert_close_but_for_roundings(results, expected):
    """Fused steps skip a few roundings to BF16, each of at most 2**-8."""
    for got, want in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert (got.float() - want.float()).norm() <= 2**-7 * want.float().norm()


def before_and_after(function, rows=64, activation_bits=16, **format):
    """`function(matmul, x, gain)` as traced, and the calls that are left after the pass."""
    width, like = {"activation_bits": activation_bits}, {"dtype": torch.bfloat16}
    weight = pack(random_matrix(rows, 64, **format), **width)
    inputs = [
        randn(3 if activation_bits == 16 else 130, 64, **like),
        randn(64, **like),
        weight.data,
    ]

    def traced(x, gain, data):
        return function(lambda x: linear(x, PackedMatrix(data, weight.layout), **width), x, gain)

    def fused():
        module = fwd_only(traced, inputs)
        graph_pass.FusionPass()(module.graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module

    module = fused()
    if activation_bits == 16:
        assert_close_but_for_roundings(module(*inputs), traced(*inputs))
    else:  # a rounding in the norm moves INT8 codes, so both sides get our norm
        with patch.object(graph_pass, "_join_to_norm"):
            torch.testing.assert_close(module(*inputs), fused()(*inputs), rtol=0, atol=0)
    return [str(node.target) for node in module.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize(
    ("function", "is_ours"),
    [
        (lambda matmul, x, gain: NORM(matmul(x), x, gain, 1e-5), True),
        (lambda matmul, x, gain: matmul(NORM(x, x, gain, 1e-5)[0]), True),
        (lambda matmul, x, gain: LONE_NORM(matmul(x) + x, gain, 1e-5), True),
        (lambda matmul, x, gain: LONE_NORM(matmul(x) + x[:1], gain, 1e-5), False),
        (lambda matmul, x, gain: LONE_NORM(matmul(x) + 1, gain, 1e-5), False),
        (lambda matmul, x, gain: LONE_NORM(torch.add(matmul(x), x, alpha=2), gain, 1e-5), False),
        (lambda matmul, x, gain: NORM(x, x, gain, 1e-5), False),
        (lambda matmul, x, gain: NORM(matmul(x), x, gain + 1, 1e-5), False),
        (lambda matmul, x, gain: NORM(matmul(x), x, None, 1e-5), False),
        (lambda matmul, x, gain: NORM(matmul(x), x, gain, 1e-5, 32), False),
        (lambda matmul, x, gain: NORM(matmul(x), x.float(), gain, 1e-5), False),
    ],
)
def test_a_plain_norm_beside_a_matmul_becomes_ours(function, is_ours):
    assert ("blockq.add_norm.default" in before_and_after(function)) == is_ours


def test_a_norm_that_is_left_alone_does_not_hold_back_the_next():
    def layers(matmul, x, gain):
        total = x * 2
        for _ in range(3):
            total = total + matmul(x)
            x = LONE_NORM(total, gain, 1e-5)
        return x

    ours = [call.split(".")[1] for call in before_and_after(layers) if "blockq" in call]
    assert ours == ["linear", "linear_norm_linear", "add_norm"]


def between_matmuls(before=lambda y: y, after=lambda y: y, keep=lambda y: ()):
    def layer(matmul, x, gain):
        y = matmul(x)
        normed, total = NORM(before(y), x, gain, 1e-5)
        return matmul(after(normed)), total, keep(y)

    return layer


@pytest.mark.parametrize(
    ("layer", "format", "is_shared"),
    [
        (between_matmuls(), {}, True),
        (
            between_matmuls(lambda y: y.view(1, -1, 64).view(-1, 64), lambda y: y.view(1, -1, 64)),
            {},
            True,
        ),
        (between_matmuls(), {"activation_bits": 8}, True),
        (between_matmuls(keep=lambda y: y), {}, False),
        (between_matmuls(after=lambda y: y * 2), {}, False),
        (between_matmuls(), {"reordered": True}, False),
    ],
    ids=["plain", "viewed", "8 bits", "used again", "scaled", "reordered"],
)
def test_two_matmuls_share_the_norm_that_only_they_touch(layer, format, is_shared):
    calls = before_and_after(layer, **format)
    assert ("blockq.linear_norm_linear.default" in calls) == is_shared
    assert ("blockq.linear.default" in calls) != is_shared


def after_a_norm(rest):
    def layer(matmul, x, gain):
        normed, total = NORM(x, x, gain, 1e-5)
        return rest(matmul, normed), total + 1

    return layer


@pytest.mark.parametrize(
    ("rest", "format", "is_joined"),
    [
        (lambda matmul, x: matmul(x), {}, True),
        (lambda matmul, x: matmul(x.view(2, -1, 64)), {}, True),
        (lambda matmul, x: (matmul(x), x), {}, False),
        (lambda matmul, x: (matmul(x), matmul(x * 2)), {}, False),
        (lambda matmul, x: matmul(x), {"reordered": True}, False),
        (lambda matmul, x: matmul(x), {"activation_bits": 16}, False),
    ],
    ids=["plain", "viewed", "used again", "two readers", "reordered", "16 bits"],
)
def test_a_norm_quantizes_for_its_only_reader(rest, format, is_joined):
    calls = before_and_after(after_a_norm(rest), 128, **{"activation_bits": 8} | format)
    assert ("blockq.norm_linear.default" in calls) == is_joined
    assert ("blockq.linear.default" in calls) != is_joined


@pytest.mark.parametrize("bits", [16, 8])
def test_inductor_compiles_a_layer_of_the_transformers_backend_to_our_kernels_alone(bits):
    first, second = (pack(random_matrix(64, n), activation_bits=bits) for n in (64, 64))

    def batched(x, weight):
        return linear(x.view(-1, x.shape[-1]), weight, activation_bits=bits).view(1, x.shape[1], -1)

    def layer(x, gain):
        total = x + batched(x, first)
        hidden = batched(LONE_NORM(total, gain, 1e-5), first)
        return NORM(batched(hidden, second), total, gain, 1e-5)

    inputs = randn(1, 3, 64, dtype=torch.bfloat16), randn(64, dtype=torch.bfloat16)
    torch._dynamo.mark_dynamic(inputs[0], 1)
    options = {"post_grad_custom_post_pass": graph_pass.FusionPass()}
    results, (code,) = run_and_get_code(torch.compile(layer, options=options), *inputs)
    assert_close_but_for_roundings(results, layer(*inputs))
    calls = re.findall(r"= torch\.ops\.(\w+\.\w+)", code.partition("def call")[2])
    assert calls == ["blockq.linear_norm_linear", "blockq.linear", "blockq.add_norm"]
    assert "cpp_fused" not in code


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["transformers", "auto"])
def test_a_whole_model_is_fused_by_vllms_compiler(tmp_path, monkeypatch, implementation):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    log = run_python(ROOT / "tests/support/compiled.py", save_tiny(tmp_path), implementation)
    result = json.loads((tmp_path / "result").read_text())
    assert (
        "fused: norms if after a sum (5), gated activations (2), RoPE and cache writes (2).\n"
        in log
    )
    assert result["calls"]["blockq::add_norm"] == 2 * 4  # two runs, of all norms but the first
    assert result["calls"]["blockq::rope_attention"] == 2 * 2
    compiled, eager = (torch.tensor(result[name]) for name in ("compiled", "eager"))
    assert (compiled - eager).norm() < 2**-8 * eager.norm()  # a few roundings to float16


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "shared"), [("float16", 0), ("bfloat16", 2 * 3)])
def test_a_whole_models_norms_quantize_under_vllms_compiler(tmp_path, monkeypatch, dtype, shared):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    run_python(ROOT / "tests/support/compiled.py", save_tiny(tmp_path), "auto", 8, dtype)
    result = json.loads((tmp_path / "result").read_text())
    assert result["calls"]["blockq::norm_linear"] == 2 * 3  # all but the first and the last
    assert result["calls"].get("blockq::linear_norm_linear", 0) == shared
    compiled, eager = (torch.tensor(result[name]) for name in ("compiled", "eager"))
    assert (compiled - eager).norm() < 4 * torch.finfo(getattr(torch, dtype)).eps * eager.norm()


@pytest.mark.slow
def test_split_layers_under_vllms_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    folder = store(save_tiny(tmp_path / "float", attention_bias=True), SPLIT)
    run_python(ROOT / "tests/support/compiled.py", folder, "auto", 8, "bfloat16")
    result = json.loads((folder / "result").read_text())
    ours = {name: count for name, count in result["calls"].items() if name.startswith("blockq::")}
    each_run = {"embedding": 1, "linear": 12, "add_norm": 4, "rope_attention": 2}
    assert ours == {f"blockq::{name}": 2 * count for name, count in each_run.items()}
    compiled, eager = (torch.tensor(result[name]) for name in ("compiled", "eager"))
    assert (compiled - eager).norm() < 4 * torch.finfo(torch.bfloat16).eps * eager.norm()


def test_the_users_own_pass_still_runs_and_keys_the_cache():
    seen, hook = [], "post_grad_custom_post_pass"
    config = CompilationConfig()
    config.inductor_compile_config[hook] = CallableInductorPass(seen.append, uuid="theirs")
    graph_pass.install(config)
    graph_pass.install(config)
    with pass_context(Range(1, 8)):
        config.inductor_compile_config[hook](graph := torch.fx.Graph())
    assert seen == [graph]
    assert config.inductor_compile_config[hook].uuid() != graph_pass.FusionPass().uuid()
