"""A stored checkpoint with one flipped bit, on each of vLLM's ways to read it."""

import re
import shutil

import pytest
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from support.damage import flip_a_bit
from support.tiny_models import save_tiny, store
from support.training import save_two
from support.vllm_twins import assert_same_bytes
from vllm_blockq.checkpoint.shards import Damaged

LAYER = "model.layers.1"


def is_damaged(tensor):
    return pytest.raises(Damaged, match=rf"^\S+ is damaged.* {re.escape(tensor)} does not match")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return store(save_tiny(tmp_path_factory.mktemp("damage") / "model", "qwen3_moe", tied=False))


@pytest.mark.parametrize(
    "tensor",
    [
        "lm_head.correction_left",
        "model.embed_tokens.qweight",
        "model.norm.weight",
        f"{LAYER}.mlp.gate.weight",
        f"{LAYER}.mlp.experts.5.up_proj.qzeros",
        f"{LAYER}.self_attn.k_proj.scales",
    ],
)
def test_load(load, stored, tmp_path, tensor):
    with is_damaged(tensor):
        load(flip_a_bit(shutil.copytree(stored, tmp_path / "copy"), tensor))


@pytest.mark.parametrize("tensor", ["model.norm.weight", f"{LAYER}.self_attn.o_proj.qweight"])
def test_reload_changes_nothing(as_worker, load, tmp_path, tensor):
    old, new = map(store, save_two(tmp_path))
    with as_worker(old) as config:
        model = get_model(vllm_config=config)
        with is_damaged(tensor):
            reload_weights(config, model, None, str(flip_a_bit(new, tensor)), True)
    assert_same_bytes(model, load(old))


def test_part_of_a_model_whose_config_has_lost_the_quantization(as_worker, stored, tmp_path):
    """vLLM makes an MTP draft's config out of a part of its target's."""
    folder = flip_a_bit(shutil.copytree(stored, tmp_path / "copy"), "model.norm.weight")
    with as_worker(stored) as config:
        model = get_model(vllm_config=config)
        del config.model_config.hf_config.quantization_config
        config.model_config.model = str(folder)
        with is_damaged("model.norm.weight"):
            get_model_loader(config.load_config).get_all_weights(config.model_config, model)
