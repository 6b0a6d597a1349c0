"""Which modules are fused, what the log says of it, and that the answers stay the same."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from vllm.config import CompilationConfig, CompilationMode
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.qwen3 import Qwen3Attention, Qwen3MLP

from emulator import needs_compiler
from engine.offline import save_with_clear_routes
from support.hopper import as_on_hopper, run_prompt
from support.tiny_models import SPLIT, save_tiny
from vllm_blockq.recipe import ServingOptions
from vllm_blockq.serve import fusion
from vllm_blockq.serve.fusion import graph_pass

pytestmark = needs_compiler

NORMS, GATES, ROPE = (
    "norms if after a sum (5)",
    "gated activations (2)",
    "RoPE and cache writes (2)",
)
NO_PASS = "norms if after a sum (5, without vLLM's compiler)"


@pytest.fixture
def fuse(as_worker, log):
    """The log's line, and how far the fused model's answers are from the unfused one's."""

    def fuse(folder, options=None, tokens=7, **arguments):
        arguments = {"dtype": "float16"} | arguments
        with as_worker(folder, {**(options or {}), "fusion": False}, **arguments) as config:
            plain = run_prompt(get_model(vllm_config=config), config, tokens)
        with as_on_hopper(), as_worker(folder, options, **arguments) as config:
            fused = run_prompt(get_model(vllm_config=config), config, tokens)
        before, line = re.findall("blockq: (.*fused.*)", log.text)
        assert before == "nothing is fused, as the option fusion is false."
        a_few_roundings = 4 * torch.finfo(config.model_config.dtype).eps
        assert (fused - plain).norm() < a_few_roundings * plain.norm()
        return line, not torch.equal(fused, plain)

    return fuse


@pytest.mark.parametrize(
    ("family", "settings", "implementation", "expected"),
    [
        ("qwen3", {}, "vllm", f"{NORMS}, {GATES}, {ROPE}."),
        (
            "llama",
            {"attention_bias": True},
            "transformers",
            f"{GATES}, {ROPE}. Unfused: {NO_PASS}.",
        ),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3", {}, "transformers", f"{GATES}, {ROPE}. Unfused: {NO_PASS}."),
                ("glm", {"pad_token_id": 0}, "transformers", f"{ROPE}"),
                ("cohere", {}, "transformers", f"{GATES}, {ROPE}."),
            ]
        ),
    ],
)
def test_a_dense_model(fuse, tmp_path, family, settings, implementation, expected):
    line, has_changed = fuse(save_tiny(tmp_path, family, **settings), model_impl=implementation)
    assert expected in line
    assert has_changed


@pytest.mark.slow
def test_gemmas_gelu_and_zero_centered_norms(fuse, tmp_path):
    line, _ = fuse(save_tiny(tmp_path, "gemma2"), dtype="bfloat16")
    assert GATES in line.partition("Unfused")[0]


def test_split_layers_keep_their_rope(fuse, tmp_path):
    line, _ = fuse(save_tiny(tmp_path, "qwen3"), SPLIT)
    unfused = "layers split by format (4, whose GEMMs take in no norm or gate)"
    assert line == f"fused: {NORMS}, {ROPE}. Unfused: {unfused}."


def test_a_mixture(fuse, tmp_path):
    line, _ = fuse(save_with_clear_routes(tmp_path, "qwen3_moe", True))
    assert line == f"fused: {NORMS}, {ROPE}, routers (2)."


def clamped_queries(self, positions, hidden_states):
    self.qkv_proj.register_forward_hook(lambda _, x, y: (y[0].clamp(-300, 300), None))
    return PLAIN_ATTENTION(self, positions, hidden_states)


def normed_after_rotating(self, positions, hidden_states):
    q, k, v = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], -1)
    pairs = zip((self.q_norm, self.k_norm), self.rotary_emb(positions, q, k), strict=True)
    q, k = (norm(x.unflatten(1, (-1, self.head_dim))).flatten(1) for norm, x in pairs)
    return self.o_proj(self.attn(q, k, v))[0]


def warmer_far_on(self, positions, hidden_states):
    warm = self.attn.register_forward_pre_hook(
        lambda _, x: ((x[0] * (1 + 0.07 * (positions[:, None] > 100))).to(x[0].dtype), *x[1:])
    )
    with warm:
        return PLAIN_ATTENTION(self, positions, hidden_states)


def scaled_input(self, positions, hidden_states):
    return PLAIN_ATTENTION(self, positions, hidden_states * 1.001)


def with_a_shortcut(self, positions, hidden_states):
    return PLAIN_ATTENTION(self, positions, hidden_states) + hidden_states


def limited(self, x):
    return self.down_proj(self.act_fn(self.gate_up_proj(x)[0].clamp(max=100)))[0]


def swapped(self, x):
    up, gate = self.gate_up_proj(x)[0].chunk(2, -1)
    return self.down_proj(F.silu(gate) * up)[0]


def twice(self, x):
    return PLAIN_MLP(self, x) * 0 + PLAIN_MLP(self, x)


PLAIN_ATTENTION, PLAIN_MLP = Qwen3Attention.forward, Qwen3MLP.forward


@pytest.mark.parametrize(
    ("attention", "mlp"),
    [
        (clamped_queries, limited),
        (normed_after_rotating, swapped),
        (warmer_far_on, twice),
        pytest.param(scaled_input, limited, marks=pytest.mark.slow),
        pytest.param(with_a_shortcut, limited, marks=pytest.mark.slow),
    ],
)
def test_a_block_that_does_anything_more_is_left_alone(fuse, tmp_path, monkeypatch, attention, mlp):
    monkeypatch.setattr(Qwen3Attention, "forward", attention)
    monkeypatch.setattr(Qwen3MLP, "forward", mlp)
    line, _ = fuse(save_tiny(tmp_path, "qwen3"))
    unfused = (each.replace(")", ", of another form)") for each in (GATES, ROPE))
    assert line == f"fused: {NORMS}. Unfused: {', '.join(unfused)}."


def test_adapters_keep_all_but_the_norms_unfused(fuse, tmp_path):
    line, _ = fuse(save_tiny(tmp_path, "qwen3"), enable_lora=True)
    unfused = (each.replace(")", ", under LoRA)") for each in (GATES, ROPE))
    assert line == f"fused: {NORMS}. Unfused: {', '.join(unfused)}."


@pytest.mark.parametrize(
    ("family", "implementation"), [("gemma", "auto"), ("llama", "transformers")]
)
def test_norms_that_the_pass_cannot_reach_are_told_as_unfused(
    load, log, tmp_path, monkeypatch, family, implementation
):
    rescaling = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    folder = save_tiny(tmp_path, family, rope_parameters=rescaling)
    monkeypatch.setattr(graph_pass, "is_installed", lambda _: True)
    with as_on_hopper():
        load(folder, max_model_len=512, model_impl=implementation)
    assert "Unfused: norms if after a sum (5, " in log.text


@pytest.mark.parametrize("mode", CompilationMode)
def test_only_vllms_own_compiler_gets_the_pass(mode):
    config = CompilationConfig(mode=mode)
    quantization = SimpleNamespace(options=ServingOptions())
    with as_on_hopper():
        fusion.prepare(SimpleNamespace(compilation_config=config, quant_config=quantization))
    assert graph_pass.is_installed(config) == (mode == CompilationMode.VLLM_COMPILE)
