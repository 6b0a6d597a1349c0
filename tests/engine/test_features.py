"""vLLM's features on a quantized model. Few engines start, and each test judges one result."""

import re
import shutil

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from engine.checks import (
    assert_matches_stored_in_transformers,
    assert_model_matches,
    assert_ran_compiled,
)
from engine.offline import Run, random_prompts, save_with_tokenizer
from support.damage import flip_a_bit
from support.inspection import round_matrices, rounded
from support.tiny_models import (
    SPLIT_FIRST,
    VOCABULARY,
    is_router,
    randomize,
    store,
    tiny_config,
    tiny_model,
)
from support.training import save_adapter, save_trained, save_two

pytestmark = pytest.mark.slow

PATTERN = "[0-9]{3}-[a-f]{4}"


def assert_right(folder, replies, products=None):
    """Each new token is the likeliest, and all have the log-probabilities of transformers."""
    for reply in replies:
        assert reply["logprobs"][-len(reply["best"]) :] == reply["best"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for name, product in (products or {}).items():
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(
            lambda _, x, y, product=product: y + x[0] @ product.T.to(y.dtype)
        )
    sequences, logprobs = ([reply[key] for reply in replies] for key in ("ids", "logprobs"))
    assert_model_matches(model, is_router, sequences, logprobs)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, peer = tmp_path_factory.mktemp("everything"), tiny_model("llama")
    save_trained(save_with_tokenizer(folder / "model", peer), folder / "trained")
    products = {
        "first": save_adapter(folder / "first", peer),
        "second": save_adapter(folder / "second", peer, ("v_proj", "up_proj"), seed=1),
    }
    save_adapter(folder / "on_table", peer, ("q_proj", "lm_head"))
    run = Run(folder, "everything", pattern=PATTERN)
    run.products = products
    return run


def test_log_probabilities_of_a_prompt_in_chunks(run):
    assert_right(run.folder / "model", run["plain"])


def test_ngram_speculation(run):
    print(run["ngram"])
    assert 0 < run["ngram"]["accepted"] < run["ngram"]["draft"]
    assert_right(run.folder / "model", run["plain"])


def test_prefix_caching(run):
    assert run["cached"][-1]["cached"] >= 128
    # A request that reads the cache has no scores for its prompt, so the first request's stand in.
    replies = [
        again | {"logprobs": first["logprobs"][: -len(first["best"])] + again["logprobs"]}
        for first, again in zip(run["plain"], run["cached"], strict=True)
    ]
    assert_right(run.folder / "model", replies)


def test_two_adapters_and_none_in_one_batch(run):
    for name, replies in run["adapters"].items():
        assert_right(run.folder / "model", replies, run.products.get(name))


def test_adapter_on_the_table_is_refused(run):
    assert re.search(r"lm_head\.lora_A.*embedding_bits: 16", run["refusal"])


def test_structured_output(run):
    assert [bool(re.fullmatch(PATTERN, text)) for text in run["structured"]] == [True] * 3


def test_weight_reload(run):
    assert_right(run.folder / "trained", run["reloaded"])


@pytest.mark.gpu
def test_all_of_them_and_sleep_in_cuda_graphs(run):
    assert_ran_compiled(run.log)
    test_ngram_speculation(run)
    test_prefix_caching(run)
    test_two_adapters_and_none_in_one_batch(run)
    test_adapter_on_the_table_is_refused(run)
    test_structured_output(run)
    assert_right(run.folder / "model", run["woken"])
    test_weight_reload(run)
    assert run.log.count("Sleep mode freed") == 2
    assert re.search("gated activations \\(2, under LoRA|nothing is fused", run.log)


def test_reload_of_a_stored_checkpoint(tmp_path):
    sources = dict(zip(("old", "new"), save_two(tmp_path), strict=True))
    stored = {name: store(source, SPLIT_FIRST) for name, source in sources.items()}
    damaged = flip_a_bit(shutil.copytree(stored["new"], tmp_path / "damaged"), "model.norm.weight")
    folders = {name: str(folder) for name, folder in stored.items()}
    run = Run(tmp_path, "stored_reloads", damaged=str(damaged), **folders)
    assert "model.norm.weight does not match its checksum" in run["refusal"]
    for name, source in sources.items():
        ids, logprobs = ([reply[key] for reply in run[name]] for key in ("ids", "logprobs"))
        assert_matches_stored_in_transformers(source, stored[name], torch.bfloat16, ids, logprobs)


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    kinds = {
        "float": {"model": "model"},
        "quantized": {"model": "model", "quantization": "blockq"},
        "stored": {"model": str(store(save_with_tokenizer(folder / "model", tiny_model("llama"))))},
    }
    return Run(folder, "drafts", drafts=kinds)


def share_accepted(draft, replies):
    """Of three guesses at a time, where the first wrong one voids the rest."""
    accepted = guessed = 0
    for reply in replies:
        ids = torch.tensor(reply["ids"])
        is_right = draft(ids[None]).logits[0, :-1].argmax(-1) == ids[1:]
        left = is_right[1 - len(reply["best"]) :]  # the first new token comes with the prompt
        while len(left):
            streak = int(left[:3].cumprod(0).sum())
            accepted, guessed, left = accepted + streak, guessed + 3, left[streak + 1 :]
    return accepted / guessed


@pytest.mark.parametrize("kind", ["float", "quantized", "stored"])
@torch.no_grad()
def test_draft_model_speculation(drafts, kind):
    """Each draft is the target in some rounding, and guesses as well as in transformers."""
    import vllm_blockq.hf  # noqa: F401

    result, folder = drafts[kind], "model-stored" if kind == "stored" else "model"
    draft = AutoModelForCausalLM.from_pretrained(drafts.folder / folder, dtype=torch.bfloat16)
    if kind == "quantized":
        round_matrices(draft, is_router)
    share, expected = result["accepted"] / result["draft"], share_accepted(draft, result["replies"])
    print(f"{share:.2f} of the guesses accepted, and {expected:.2f} in transformers")
    assert share == pytest.approx(expected, rel=0.2)  # a near-tie may fall either way
    assert_right(drafts.folder / "model", result["replies"])


def _bert(**settings):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 208}
    return AutoConfig.for_model(
        "bert", vocab_size=VOCABULARY, num_hidden_layers=2, **sizes, **settings
    )


# The model's class and config, vLLM's task, and the same result from transformers' outputs.
POOLERS = {
    "qwen3-embedder": (
        *(AutoModel, tiny_config("qwen3", tied=False), "embed"),
        lambda outputs: outputs.last_hidden_state[0, -1],
    ),
    "bert-embedder": (AutoModel, _bert(), "embed", lambda outputs: outputs.last_hidden_state[0, 0]),
    "llama-classifier": (
        AutoModelForSequenceClassification,
        tiny_config("llama", tied=False, num_labels=32, pad_token_id=None),
        *("classify", lambda outputs: outputs.logits[0]),
    ),
    "bert-classifier": (
        *(AutoModelForSequenceClassification, _bert(num_labels=32), "classify"),
        lambda outputs: outputs.logits[0],
    ),
}


@pytest.fixture(scope="module")
def poolers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("poolers")
    for name, (kind, config, *_) in POOLERS.items():
        save_with_tokenizer(
            folder / name, randomize(kind.from_config(config, dtype=torch.bfloat16))
        )
    return Run(folder, "pooling", poolers={name: case[2] for name, case in POOLERS.items()})


@pytest.mark.parametrize("name", POOLERS)
@torch.no_grad()
def test_pooling_model(poolers, name):
    kind, _, _, pool = POOLERS[name]
    model = kind.from_pretrained(poolers.folder / name, dtype=torch.bfloat16)

    def pooled():
        return torch.stack([pool(model(torch.tensor([ids]))) for ids in random_prompts()]).float()

    unquantized = pooled()
    for name_of_weight, weight in model.named_parameters():
        is_float = re.search("position|token_type|pooler|score|classifier", name_of_weight)
        if weight.ndim == 2 and not is_float:
            is_tied = model.config.tie_word_embeddings and len(weight) == VOCABULARY
            weight.copy_(rounded(weight, is_head=is_tied))
    narrow = pooled()
    model.float()
    truth = pooled()
    error, noise, quantization = (
        (each - truth).norm() for each in (torch.tensor(poolers[name]), narrow, unquantized)
    )
    print(f"engine {error:.4f}, transformers {noise:.4f}, unquantized {quantization:.4f}")
    assert error < 2.5 * noise < quantization
