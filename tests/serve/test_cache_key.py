"""vLLM loads a cached graph without checking it, so what shapes a graph must be in its key."""

import pytest
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.config import CompilationMode
from vllm.model_executor.model_loader import get_model

from support.families import FAMILIES
from support.foreign import edited
from support.tiny_models import read_tensors, save_tiny, write_tensors
from vllm_blockq.serve import cache_key
from vllm_blockq.serve.fusion import graph_pass


@pytest.fixture
def key_of(as_worker):
    """The key under which vLLM would compile a model's stack of decoder layers."""

    def key_of(folder, options=None, fused=None, **arguments):
        with as_worker(folder, options, **arguments) as config:
            model = get_model(vllm_config=config)
            config.compilation_config.mode = CompilationMode.VLLM_COMPILE  # or passes do not count
            if fused:
                graph_pass.install(config.compilation_config)
            stacks = (vars(module) for module in model.modules() if hasattr(module, "layers"))
            own = next((stack["vllm_config"] for stack in stacks if "vllm_config" in stack), config)
            return str(aot_compile_hash_factors(own))

    return key_of


def test_key_follows_the_options_and_the_version(key_of, tmp_path, monkeypatch):
    save_tiny(tmp_path, "qwen3")
    recipes = [{}, {"symmetric": True}, {"embedding_rank": 4}, {"skip": ["*.1.mlp.down_proj"]}]
    keys = [key_of(tmp_path, options) for options in recipes]
    assert key_of(tmp_path, {}) == keys[0]
    monkeypatch.setattr(cache_key, "version", lambda name: "another")
    assert len({*keys, key_of(tmp_path, {})}) == len(recipes) + 1


@pytest.mark.slow
def test_key_of_a_language_model_inside_a_multimodal_one_follows_the_options(key_of, tmp_path):
    FAMILIES["qwen2_5_vl"].save(tmp_path)
    keys = [key_of(tmp_path, {"bits": bits}, skip_tokenizer_init=False) for bits in (4, 4, 8)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.slow
def test_key_follows_tensors_that_change_under_one_path_and_config(key_of, tmp_path):
    folder = edited("gptq_act_order", tmp_path / "model")
    before = key_of(folder, max_model_len=32)
    tensors = read_tensors(folder)
    orders = {name: t.sort().values for name, t in tensors.items() if name.endswith("g_idx")}
    write_tensors(folder, tensors | orders)
    assert key_of(folder, max_model_len=32) != before


@pytest.mark.slow
def test_key_follows_the_fusions(key_of, tmp_path, monkeypatch):
    save_tiny(tmp_path, "qwen3")
    monkeypatch.setattr("vllm_blockq.serve.fusion.prepare", lambda engine: None)
    keys = {key_of(tmp_path), key_of(tmp_path, fused=True)}
    monkeypatch.setattr(graph_pass.inspect, "getsource", lambda module: "another pass")
    assert len(keys | {key_of(tmp_path, fused=True)}) == 3
