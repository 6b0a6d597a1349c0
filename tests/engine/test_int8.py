"""An engine with 8-bit activations loses what `blockq eval` says that it will."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import vllm_blockq.hf  # noqa: F401
from engine.checks import assert_ran_compiled
from engine.offline import Run, save_with_clear_routes
from support.tiny_models import SPLIT_FIRST, VOCABULARY, save_tiny, store, tiny_model
from support.training import save_adapter
from vllm_blockq.evaluation.int8 import use_8_bit_activations

pytestmark = pytest.mark.slow

PROMPT = torch.randint(VOCABULARY, (200,), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    folders = {
        "dense": str(store(save_tiny(folder / "dense"), SPLIT_FIRST)),
        "experts": str(store(save_with_clear_routes(folder / "experts", "qwen3_moe", False))),
    }
    products = save_adapter(folder / "first", tiny_model("llama"))
    run = Run(folder, "int8", long_prompts=[PROMPT.tolist()], **folders)
    run.folders, run.products = folders | {"adapter": folders["dense"]}, products
    return run


def logprobs(model):
    return model(PROMPT[None]).logits[0, :-1].log_softmax(-1).gather(1, PROMPT[1:, None])[:, 0]


@pytest.mark.parametrize("case", ["dense", "adapter", "experts"])
@torch.no_grad()
def test_the_engine_is_as_far_from_16_bits_as_the_evaluation(run, case):
    """Any rounding moves some INT8 codes, so the two losses agree in size, not token by token."""
    (reply,) = run[case]
    assert_ran_compiled(run.log)
    model = AutoModelForCausalLM.from_pretrained(run.folders[case], dtype=torch.float32)
    for name, product in run.products.items() if case == "adapter" else ():
        model.get_submodule(name.removesuffix(".weight")).register_forward_hook(
            lambda _, x, y, product=product: y + x[0] @ product.T
        )
    plain = logprobs(model)
    use_8_bit_activations(model)
    expected, served = logprobs(model) - plain, torch.tensor(reply["logprobs"][:199]) - plain
    agreement = torch.cosine_similarity(served, expected, dim=0)
    print(f"engine {served.norm():.4f}, evaluation {expected.norm():.4f}, cosine {agreement:.2f}")
    assert 0.8 < served.norm() / expected.norm() < 1.2
    assert agreement > 0.4  # the folded weights, half of the loss, are the same
