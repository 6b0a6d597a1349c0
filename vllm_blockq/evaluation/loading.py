"""A folder's tokenizer and model, loaded by transformers, with each fault in one line."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils import logging

import vllm_blockq.hf  # noqa: F401
from blockq_kernels import dequantize
from vllm_blockq.checkpoint.folder import CONFIG, INDEX, Folder, read_json
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.manifest import METHOD
from vllm_blockq.convert.architecture import parsed_config
from vllm_blockq.convert.output.companions import copy_files, is_text_setting
from vllm_blockq.convert.output.copies import is_weights
from vllm_blockq.convert.output.listing import fetch_files, list_files
from vllm_blockq.evaluation.deferred import DeferredTensor
from vllm_blockq.modules import EXPERT, GPT_OSS


def load_tokenizer(folder: Folder, trust_remote_code: bool) -> Any:
    with _readable(folder) as path:
        try:
            tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
        except Exception as error:  # a broken file can surface as any type
            raise ValueError(
                f"The tokenizer of {folder.name} cannot be loaded: "
                f"{type(error).__name__}: {str(error).replace(str(path), folder.name)}"
            ) from error
    tokenizer.name_or_path = folder.name
    return tokenizer


def load_model(kind: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Load a model to the host. Each of its FP8 or FP4 weights is a `DeferredTensor`."""
    folder = checkpoint.folder
    # Tensors of another shape are refused here, by name.
    options = {"dtype": dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
    if checkpoint.method not in (None, METHOD):
        tensors = {name: _deferred_if_decoded(folder, name) for name in checkpoint.floats}
        tensors |= _fp4_weights(checkpoint, dtype)
        config = parsed_config(kind.config_class, checkpoint.config)
        model, report = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    else:
        with _readable(folder) as path:
            model, report = kind.from_pretrained(path, use_safetensors=True, **options)
    if missing := report["missing_keys"]:
        raise ValueError(f"{folder.name} lacks the tensor {min(missing)}.")
    if mismatched := report["mismatched_keys"]:
        raise ValueError(
            f"{folder.name} stores {min(mismatched)[0]} in another shape than its config gives."
        )
    return model


def _deferred_if_decoded(folder: Folder, tensor: str) -> torch.Tensor:
    if tensor not in folder.decoders:
        return folder.read(tensor)
    shape, dtype = folder.headers[tensor]
    like = torch.empty(shape, dtype=dtype, device="meta")
    return DeferredTensor(like, partial(folder.decode, tensor))


def _fp4_weights(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """transformers takes gpt-oss's experts only as stacks, and transposed."""

    def decoded(name: str, device: torch.device) -> torch.Tensor:
        return dequantize(checkpoint.matrix(name).to(device, torch.float32)).to(dtype)

    def deferred(name: str) -> torch.Tensor:
        module = checkpoint.modules[name]
        like = torch.empty(module.rows, module.columns, dtype=dtype, device="meta")
        return DeferredTensor(like, partial(decoded, name))

    weights, stacks = {}, defaultdict(list)
    for name in checkpoint.modules:
        if checkpoint.config.get("model_type") == GPT_OSS and (expert := EXPERT.fullmatch(name)):
            stacks[f"{expert['layer']}.{expert['projection']}"].append(
                (int(expert["number"]), name)
            )
        else:
            weights[f"{name}.weight"] = deferred(name)
    for stack, experts in stacks.items():
        weights[stack] = torch.stack([deferred(name).T for _, name in sorted(experts)])
    return weights


@contextmanager
def without_warnings() -> Iterator[None]:
    """What transformers would warn of, we refuse in one line."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@contextmanager
def without_bars() -> Iterator[None]:
    with ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        yield


@contextmanager
def _readable(folder: Folder) -> Iterator[Path]:
    """Mirror a folder without byte-order marks, which transformers cannot read past."""
    with TemporaryDirectory() as name:
        path = Path(name)
        names, _ = list_files(folder)
        files = fetch_files(folder, list(filter(_is_read_on_loading, names)))
        texts = {name: file for name, file in files.items() if is_text_setting(name)}
        copy_files(texts, path)
        for file in (folder.path / CONFIG, *folder.path.glob(INDEX)):
            (path / file.name).write_text(json.dumps(read_json(file)))
        for file in {*files.values(), *folder.weight_files} - {*texts.values()}:
            (path / file.name).symlink_to(file.resolve())
        yield path


def _is_read_on_loading(name: str) -> bool:
    """Tell what to mirror: all that a model's own tokenizer may read, and no adapter."""
    if is_text_setting(name):
        return True
    is_for_people = name.lower().endswith((".md", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".mp4"))
    return not (
        "/" in name or is_weights(name) or is_for_people or name in (CONFIG, "adapter_config.json")
    )
