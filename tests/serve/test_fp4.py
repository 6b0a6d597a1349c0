"""FP4 checkpoints in vLLM's layers. The readers are held to the tools elsewhere."""

import pytest
import torch

from blockq_kernels import dequantize
from support import fp4
from support.foreign import FLOAT_TABLE
from support.inspection import DEVICE, packed_layers
from support.matrices import randn
from support.tiny_models import save_tiny, store
from support.vllm_twins import assert_same_bytes, assert_same_weights, save_twin
from vllm_blockq.checkpoint.formats import open_checkpoint

pytestmark = pytest.mark.usefixtures("floats_stay_as_loaded")

TABLE = "model.embed_tokens"
KINDS = ["mxfp4", "nvfp4"]


@pytest.mark.parametrize("name", [name for name in fp4.NAMES if "fp8" not in name])
def test_layers_hold_the_tools_codes(load, tmp_path, name):
    model = load(fp4.ROOT / name, FLOAT_TABLE)
    kinds = [layer.quant_method.layout.format.kind for layer in packed_layers(model).values()]
    assert kinds == [name.rpartition("_")[2]] * 4
    twin = save_twin(fp4.ROOT / name, tmp_path, torch.bfloat16)
    assert_same_weights(model, load(twin, quantization=None))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fused_parts_experts_and_a_tied_table_keep_their_own_scales(load, tmp_path, kind, dtype):
    source = fp4.with_random_codes(save_tiny(tmp_path / "in", "qwen3_moe"), kind, fp4.is_matrix)
    model, twin = load(source, dtype=dtype), save_twin(source, tmp_path / "twin", dtype)
    assert_same_weights(model, load(twin, quantization=None, dtype=dtype))
    assert_same_bytes(model, load(store(source), dtype=dtype))

    lookup, head = model.model.embed_tokens, model.lm_head
    assert (head.weight.data_ptr(), head.quant_method.layout.format.kind) == (
        lookup.weight.data_ptr(),
        kind,
    )
    table = dequantize(open_checkpoint(source).matrix(TABLE).to(DEVICE, torch.float32))
    assert torch.equal(lookup(torch.arange(len(table), device=DEVICE)), table.to(dtype))
    x = randn(3, table.shape[1], dtype=dtype, device=DEVICE)
    logits, truth = head.quant_method.apply(head, x)[:, : len(table)], x.float() @ table.T
    assert (logits - truth).abs().max() < torch.finfo(dtype).eps * truth.abs().max()


def save_gpt_oss(folder):
    """With the experts of gpt-oss-20b, but two."""
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 1}
    sizes |= {"num_local_experts": 2, "num_experts_per_tok": 2, "layer_types": ["full_attention"]}
    return fp4.save_gpt_oss(folder, **sizes)


def save_mixture(folder, kind):
    """With the experts of Qwen3-30B-A3B, but two."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 2}
    sizes |= {"num_attention_heads": 16, "num_hidden_layers": 1}
    return fp4.with_random_codes(save_tiny(folder, "qwen3_moe", **sizes), kind)


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("gpt-oss", marks=pytest.mark.slow)])
def test_served_weights_take_at_most_3_percent_more_than_in_their_files(load, tmp_path, kind):
    source = save_mixture(tmp_path, kind) if kind in KINDS else save_gpt_oss(tmp_path)
    checkpoint = open_checkpoint(source)
    model = load(source, FLOAT_TABLE | ({} if kind in KINDS else {"skip": ["*.self_attn.*"]}))
    stored = sum(each.nbytes for name in checkpoint.modules for each in checkpoint.headers(name))
    served = sum(weight.nbytes for weight in model.parameters() if weight.dtype == torch.uint8)
    print(f"{served:,} bytes from {stored:,}: {served / stored - 1:.2%} more")
    assert stored <= served <= 1.03 * stored
