"""Which LoRA adapters load. What they compute is in engine/test_features.py."""

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.model_loader import get_model

from blockq_kernels import linear, pack
from support.inspection import DEVICE
from support.matrices import randn, random_matrix
from support.tiny_models import save_tiny, store, tiny_model
from support.training import save_adapter
from vllm_blockq.serve.fusion.graph_pass import FusionPass


@pytest.fixture
def add_adapters(as_worker, tmp_path):
    """Offer adapters in turn to one model, and give for each its error, or None if it loaded."""

    def add_adapters(folder, peer, all_targets, options=None, **arguments):
        errors = []
        with as_worker(folder, options, enable_lora=True, **arguments) as config:
            model = get_model(vllm_config=config)
            device = torch.device(DEVICE)
            manager = LRUCacheWorkerLoRAManager(config, device, model.embedding_modules)
            manager.create_lora_manager(model, config)
            for number, targets in enumerate(all_targets, 1):
                save_adapter(path := tmp_path / f"adapter{number}", peer, targets)
                before = manager.list_adapters()
                try:
                    manager.add_adapter(LoRARequest(str(number), number, str(path)))
                except ValueError as error:
                    errors.append(str(error))
                    assert manager.list_adapters() == before
                else:
                    errors.append(None)
                    assert number in manager.list_adapters()
        return errors

    return add_adapters


@pytest.mark.parametrize(
    ("tied", "is_stored", "implementation"),
    [
        (True, False, "auto"),
        pytest.param(False, False, "transformers", marks=pytest.mark.slow),
        pytest.param(True, True, "auto", marks=pytest.mark.slow),
    ],
)
def test_only_adapters_on_a_packed_table_are_refused(
    add_adapters, tmp_path, tied, is_stored, implementation
):
    folder = save_tiny(tmp_path / "model", tied=tied)
    targets = [("_proj",), ("q_proj", "embed_tokens"), ("lm_head",), ("down_proj",)]
    first, lookup, head, last = add_adapters(
        store(folder) if is_stored else folder,
        tiny_model("llama", tied),
        targets,
        model_impl=implementation,
    )
    assert (first, last) == (None, None)
    assert "embed_tokens.lora_embedding_A" in lookup
    assert "lm_head.lora_A" in head
    assert all("embedding_bits: 16" in error for error in (lookup, head))


def test_tables_in_float_take_adapters(add_adapters, tmp_path):
    folder, peer = save_tiny(tmp_path / "model"), tiny_model("llama")
    targets = [("q_proj", "embed_tokens", "lm_head")]
    assert add_adapters(folder, peer, targets, {"embedding_bits": 16}) == [None]


@pytest.mark.slow
def test_mixture_takes_adapters_once_they_are_kept_off_its_experts(add_adapters, tmp_path):
    folder, peer = save_tiny(tmp_path / "model", "qwen3_moe"), tiny_model("qwen3_moe")
    targets = ("q_proj", "o_proj")
    assert add_adapters(folder, peer, [targets], lora_target_modules=list(targets)) == [None]
    for modules in (None, ["q_proj", "experts"]):
        with pytest.raises(ValueError, match=r"experts under LoRA.*--lora-target-modules"):
            add_adapters(folder, peer, [], lora_target_modules=modules)


@torch.library.custom_op("blockq_tests::expand", mutates_args=["y"])
def expand(x: torch.Tensor, product: torch.Tensor, y: torch.Tensor) -> None:
    """As on a GPU, where vLLM's kernel adds an adapter's share to a matmul's result in place."""
    y += x @ product.T


@pytest.mark.slow
@pytest.mark.parametrize("adapted", ["up", "down"])
def test_fusions_keep_an_adapters_share(adapted):
    up, down = pack(random_matrix(128, 64)), pack(random_matrix(64, 64))
    product, x, gain = (randn(*shape, dtype=torch.bfloat16) for shape in [(128, 64), (3, 64), [64]])

    def matmul(x, weight, name):
        y = linear(x, weight).view(1, len(x), -1)
        if name == adapted:
            expand(x, product[: y.shape[-1]], y.flatten(0, 1))
        return y.flatten(0, 1)

    def layer(x, gain):
        hidden = SiluAndMul.forward_native(matmul(x, up, "up"))
        return torch.ops.vllm_ir.fused_add_rms_norm(matmul(hidden, down, "down"), x, gain, 1e-5)

    options = {"post_grad_custom_post_pass": FusionPass(), "enable_auto_functionalized_v2": False}
    results = torch.compile(layer, options=options)(x, gain)
    for got, want in zip(results, layer(x, gain), strict=True):
        assert (got.float() - want.float()).norm() <= 2**-7 * want.float().norm()
