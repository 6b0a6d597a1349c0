"""Models that reach for a table's `weight` are refused, and load with the tables in float."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from vllm.model_executor.models.gemma4_mm import Gemma4ForConditionalGeneration
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from plugin.checkpoints import REAL_MODEL, VOCABULARY, read_tensors, save_tiny
from plugin.inspection import DEVICE, packed_layers
from vllm_blockq import table_readers

ADVICE = "Set the blockq option embedding_bits to 16"


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("method", ["from_2_way_softmax", "no_post_processing"])
def test_classifier_made_from_rows_of_the_head(load, tmp_path, method, tied):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    tokenizer.save_pretrained(save_tiny(tmp_path, "qwen3", tied))
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["a", "b"],
        "method": method,
    }
    with pytest.raises(ValueError, match=f"classifier_from_token reads.*{ADVICE}"):
        load(tmp_path, runner="pooling", hf_overrides=overrides)
    overrides["blockq"] = {"embedding_bits": 16}
    model = load(tmp_path, runner="pooling", hf_overrides=overrides)
    head = read_tensors(tmp_path)["model.embed_tokens.weight" if tied else "lm_head.weight"]
    rows = head[tokenizer.convert_tokens_to_ids(["a", "b"])].float()
    expected = rows.diff(dim=0) if method == "from_2_way_softmax" else rows
    score = model.score(torch.eye(head.shape[1], device=DEVICE)).T
    torch.testing.assert_close(score.cpu(), expected)
    assert len(packed_layers(model)) == 2 * 4


@pytest.mark.parametrize("keep", [setattr, torch.nn.Module.register_buffer])
def test_tensor_made_on_the_embeddings_device(load, tmp_path, monkeypatch, keep):
    load_weights = Qwen3ForCausalLM.load_weights

    def make_scratch_then_load(self, weights):
        keep(self.model, "scratch", torch.zeros(8, device=self.model.embed_tokens.weight.device))
        return load_weights(self, weights)

    monkeypatch.setattr(Qwen3ForCausalLM, "load_weights", make_scratch_then_load)
    with pytest.raises(ValueError, match=rf"Qwen3ForCausalLM: model\.scratch was left.*{ADVICE}"):
        load(save_tiny(tmp_path, "qwen3"))
    assert not load(tmp_path, {"embedding_bits": 16}).model.scratch.is_meta


def test_gemma_4_keeps_its_per_layer_embeddings_or_is_refused(load, tmp_path):
    vision = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    text = vision | {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY}
    text |= {"hidden_size_per_layer_input": 16}
    config = AutoConfig.for_model("gemma4", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    options = {}
    if not hasattr(Gemma4ForConditionalGeneration, "_per_layer_embeddings_on"):
        with pytest.raises(ValueError, match=f"per_layer_embeddings was left.*{ADVICE}"):
            load(tmp_path, language_model_only=True)
        options = {"embedding_bits": 16}
    model = load(tmp_path, options, language_model_only=True)
    model.embed_input_ids(torch.tensor([3, 4, 5], device=DEVICE))
    assert model.per_layer_embeddings[:3].any()


def test_model_that_computes_in_the_type_of_its_table(configure, tmp_path):
    config = configure(save_tiny(tmp_path)).model_config
    config.hf_config.model_type = "embedding_gemma2"
    with pytest.raises(ValueError, match=f"computes in the type.*{ADVICE}"):
        table_readers.refuse_known(config)
