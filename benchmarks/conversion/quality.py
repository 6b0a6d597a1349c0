"""KL divergence from the float model: blockq beside the plain rule, in float32 on a CPU.

python -m benchmarks.conversion.quality MODEL --text wikitext-2-test.txt [--formats 4/32 4/128]
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import vllm_blockq.hf  # noqa: F401
from benchmarks.conversion.scoring import Original
from blockq_kernels import dequantize
from blockq_kernels.format import Format
from blockq_kernels.quantizers.matrix import quantize_to
from vllm_blockq.convert.driver import quantize_checkpoint
from vllm_blockq.evaluation.windows import SAMPLE
from vllm_blockq.modules import Module, Role
from vllm_blockq.plan import plan
from vllm_blockq.recipe import Recipe

RULES = ("plain", "load", "stored")

Rule = Callable[[Tensor, Format], Tensor]


def plain_rule(weight: Tensor, format: Format) -> Tensor:
    """As ONNX Runtime's default quantizer and llama.cpp's Q4_0: the peak is the lowest code."""
    middle, columns = 1 << (format.bits - 1), weight.shape[1]
    blocks = F.pad(weight, (0, -columns % format.block_size)).unflatten(1, (-1, format.block_size))
    scale = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -middle).bfloat16().float()
    steps = (blocks / scale).nan_to_num_(0).round_().clamp_(-middle, middle - 1)
    return (steps * scale).flatten(1)[:, :columns]


def while_loading(weight: Tensor, format: Format) -> Tensor:
    """What `--quantization blockq` does to a float model that it runs in BF16."""
    matrix = quantize_to(weight.bfloat16(), format)
    return dequantize(matrix.to(dtype=torch.float32))


def matrices(model: nn.Module) -> Iterator[tuple[Module, Tensor]]:
    """Yield a view of each matrix, with rows as outputs. A tied table comes once."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    for name, layer in model.named_modules():
        if layer is head:
            yield Module(name, Role.HEAD), layer.weight
        elif layer is embedding and layer.weight is not head.weight:
            yield Module(name, Role.EMBEDDING), layer.weight
        elif isinstance(layer, nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            yield Module(name, Role.LINEAR), weight
        elif hasattr(layer, "has_gate"):
            for stack in (each for each in layer.parameters() if each.dim() == 3):
                for expert in stack.mT if layer.is_transposed else stack:
                    yield Module(name, Role.EXPERT_UP), expert


def simulated(original: nn.Module, recipe: Recipe, rule: Rule) -> nn.Module:
    model = copy.deepcopy(original)
    for module, weight in matrices(model):
        if format := plan([module], recipe, tied=False)[module.name]:
            weight.copy_(rule(weight, format))
    return model


def stored(name: str, recipe: Recipe) -> tuple[nn.Module, int]:
    """The checkpoint that `blockq quantize` makes, and the bytes of its weight files."""
    with TemporaryDirectory() as folder:
        quantize_checkpoint(name, folder, recipe)
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), size


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, default=SAMPLE)
    parser.add_argument("--formats", nargs="+", default=["8/32", "4/32", "4/128", "2/32"])
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    arguments = parser.parse_args()

    original = Original(arguments.model, arguments.text)
    print("| Bits | Block | Rule | KL | Top-1 | Perplexity | In float | MB |\n" + "|---" * 8 + "|")
    for bits, block_size in (map(int, each.split("/")) for each in arguments.formats):
        recipe = Recipe(bits=bits, block_size=block_size)
        for rule in arguments.rules:
            if rule == "stored":
                model, size = stored(arguments.model, recipe)
            else:
                simulation = plain_rule if rule == "plain" else while_loading
                model, size = simulated(original.model, recipe, simulation), None
            print(
                f"| {bits} | {block_size} | {rule} | {original.cells_for(model)} "
                f"| {f'{size / 1e6:.1f}' if size else ''} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
