"""Checkpoints of every kind to export, and blockq's own answer to compare an export with."""

import os
import shutil
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

import vllm_blockq.hf  # noqa: F401
from blockq_kernels.format import Format
from blockq_kernels.quantizers.matrix import quantize_to
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.writer import Writer
from vllm_blockq.export.driver import export_checkpoint

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TOKENS = torch.randint(3, 64, (48,), generator=torch.Generator().manual_seed(0)).tolist()
TEXT = (
    "The lighthouse keeper rose before dawn, climbed the hundred and twelve steps, and trimmed "
    "the lamp. Ships had passed all night: two trawlers, a ferry bound for the islands, and a "
    "tanker so long that it seemed not to move at all. He wrote each of them in the log, with the "
    "wind and the height of the swell, and then went down to make coffee. At noon the supply boat "
    "brought flour, batteries and a letter from his sister, who asked when he was coming home."
)


def export(stored, format, **flags):
    return export_checkpoint(stored, stored.with_name(f"{stored.name}-{format}"), format, **flags)


def store_as(source, format_of, tied_table=None):
    """A checkpoint with any format for any module, which `quantize` would not always write."""
    checkpoint, out = open_checkpoint(source), source.with_name(f"{source.name}-stored")
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("model.safetensors", "config.json"))
    writer, generator = Writer(out), torch.Generator().manual_seed(0)
    for name in checkpoint.modules:
        writer.add_matrix(name, checkpoint.matrix(name))
    for tensor in checkpoint.floats:
        name, weight = tensor.removesuffix(".weight"), checkpoint.tensor(tensor)
        if weight.ndim != 2 or (format := format_of(name)) is None:
            writer.add_float(tensor, weight)
        elif format.reordered:
            order = torch.randperm(weight.shape[1], generator=generator).int()
            matrix = quantize_to(weight[:, order], replace(format, reordered=False))
            writer.add_matrix(name, replace(matrix, column_order=order))
        else:
            writer.add_matrix(name, quantize_to(weight, format))
    writer.finish(checkpoint.config, tied_table, {})
    return out


def by_ending(formats, default=Format(4, 32, False)):  # noqa: B008
    return lambda name: next((f for end, f in formats.items() if name.endswith(end)), default)


@torch.no_grad()
def logprobs_in_transformers(folder, tokens, auto=AutoModelForCausalLM):
    """In float32, of what follows each token. Only the eager attention caps Gemma 2's scores."""
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def logprobs_in_genai(folder, tokens, stepped=4):
    """The same in onnxruntime-genai, which takes the last tokens one at a time."""
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(folder))
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model = onnxruntime_genai.Model(config)
    parameters = onnxruntime_genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(tokens) + 1)
    generator, rows = onnxruntime_genai.Generator(model, parameters), []
    for run in (tokens[:-stepped], *([token] for token in tokens[-stepped:])):
        generator.append_tokens(run)
        rows.append(torch.from_numpy(generator.get_output("logits"))[0])
    return torch.cat(rows).log_softmax(-1)


def divergence(truth, logprobs):
    kl = float((truth.exp() * (truth - logprobs)).sum(-1).mean())
    print(f"KL divergence from blockq: {kl:.3g}")
    return kl
