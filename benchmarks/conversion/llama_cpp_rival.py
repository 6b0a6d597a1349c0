"""Quantize with llama.cpp and an importance matrix, and score the weights as `blockq eval` does.

This needs llama-imatrix and llama-quantize on the path, and the gguf package. Packaged builds lack
llama.cpp's converter, so the float GGUF is written here, for the SmolLM2 models alone.
"""

import argparse
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM

from benchmarks.conversion.scoring import Original
from vllm_blockq.evaluation.windows import SAMPLE, WINDOW_TOKENS


def write_float(model: Any, tokenizer: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)

    ids, added = range(config.vocab_size), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([gguf.TokenType["CONTROL" if id in added else "NORMAL"] for id in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's RoPE pairs neighbours, and not the two halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> None:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(done.stderr)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("samples", type=Path, help="a file from own_samples.py")
    parser.add_argument(
        "types", nargs="+", help="such as Q4_K_M, or IQ4_NL/Q5_0 to set the table's"
    )
    parser.add_argument("--text", type=Path, default=SAMPLE)
    options = parser.parse_args()

    original = Original(options.model, options.text)
    tokenizer = original.tokenizer
    with TemporaryDirectory() as folder:
        source, text, matrix, out = (
            Path(folder, name) for name in ("float.gguf", "samples.txt", "imatrix.gguf", "out.gguf")
        )
        threads = torch.get_num_threads()
        write_float(original.model, tokenizer, source)
        text.write_text("".join(tokenizer.batch_decode(torch.load(options.samples))), "utf-8")
        reading = "--parse-special", "--no-ppl", "-c", WINDOW_TOKENS, "-t", threads
        run("llama-imatrix", "-m", source, "-f", text, "-o", matrix, *reading)

        print("| Type | Table | KL | Top-1 | Perplexity | In float | MB |\n" + "|---" * 7 + "|")
        for kind, _, table in (each.partition("/") for each in options.types):
            flags = ["--token-embedding-type", table] if table else []
            run("llama-quantize", "--imatrix", matrix, *flags, source, out, kind, threads)
            tensors = {each.name: each for each in gguf.GGUFReader(out).tensors}
            model = AutoModelForCausalLM.from_pretrained(
                folder, gguf_file=out.name, dtype=torch.float32
            )
            print(
                f"| {kind} | {tensors['token_embd.weight'].tensor_type.name} "
                f"| {original.cells_for(model)} "
                f"| {sum(each.n_bytes for each in tensors.values()) / 1e6:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
