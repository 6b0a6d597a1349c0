"""The model that a config describes, built by transformers with no weights."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from vllm_blockq.checkpoint.folder import CONFIG, Folder
from vllm_blockq.checkpoint.places import Places
from vllm_blockq.modules import EXPERT

_SPARE_PARAMETERS = 20_000


def build_model(
    folder: Folder, config: Mapping[str, Any], tensors: Collection[str], trust_remote_code: bool
) -> Any:
    """Build the checkpoint's class on the meta device.

    That is transformers' own wherever it has a place for the tensors, so that the code which
    `auto_map` names runs only when nothing else would do.
    """
    family, own = config.get("model_type"), _own_class(config)
    if not (isinstance(family, str) and family in transformers.CONFIG_MAPPING):
        if own is None:
            raise ValueError(
                f"transformers {transformers.__version__} does not know the model_type "
                f"{family!r} of {folder.name}. Upgrade it, or quantize while loading with vLLM."
            )
        need = f"The model_type {family!r} is"
    elif own and _class_name(own[1]) in _named(config) and not _built_in_class(config):
        need = f"The class {_class_name(own[1])} is"
    else:
        with _building(folder, tensors):
            model = _built_in(config)
        if own is None or (unknown := _unknown_weight(model, tensors)) is None:
            return model
        need = f"{type(model).__name__} has no place for the tensor {unknown}, and a class is"
    if not trust_remote_code:
        raise ValueError(
            f"{need} defined by Python code in {folder.name}. "
            "Read that code, and pass --trust-remote-code to run it."
        )
    with _building(folder, tensors):
        return _remote(folder, config, *own)


def tables_of(model: Any) -> list[tuple[Any, Any]]:
    """Pair each token embedding with its LM head or None. A wrapper has those of its parts."""
    if isinstance(model, transformers.PreTrainedModel):
        with suppress(NotImplementedError):
            if isinstance(embedding := model.get_input_embeddings(), nn.Embedding):
                head = model.get_output_embeddings()
                return [(embedding, head if hasattr(head, "weight") else None)]
    return [pair for part in model.children() for pair in tables_of(part)]


def is_causal(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def task_head_of(model: Any) -> set[nn.Module]:
    """Find the layers that a classifier or reward model adds to its base, whatever their names."""
    return set() if model.can_generate() else set(model.modules()) - set(model.base_model.modules())


def _named(config: Mapping[str, Any]) -> list[str]:
    names = config.get("architectures")
    return list(map(str, names)) if isinstance(names, list) else []


def _class_name(reference: str) -> str:
    return reference.rpartition(".")[2]


def _built_in_class(config: Mapping[str, Any]) -> Any:
    for name in _named(config):
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    return None


def _own_class(config: Mapping[str, Any]) -> tuple[str, str] | None:
    """Pick from `auto_map` the class that `architectures` names, or else the causal one."""
    if not isinstance(entries := config.get("auto_map"), Mapping):
        return None
    return max(
        ((auto, str(own)) for auto, own in entries.items() if auto.startswith("AutoModel")),
        key=lambda pair: (_class_name(pair[1]) in _named(config), pair[0].endswith("CausalLM")),
        default=None,
    )


def _unknown_weight(model: Any, tensors: Collection[str]) -> str | None:
    """Find a weight that the model lacks. Tools add biases and take experts apart."""
    places = Places(model)
    weights = (t for t in tensors if t.endswith(".weight") and not EXPERT.match(t))
    return next((t for t in weights if not (places.place_of(t) or places.is_spare(t))), None)


def parsed_config(kind: Any, config: Mapping[str, Any]) -> Any:
    """Make a config from the parsed file, as transformers cannot read past a byte-order mark."""
    return kind.from_dict(kind._decode_special_floats(dict(config)))  # which copies it


def _built_in(config: Mapping[str, Any]) -> Any:
    parsed = parsed_config(transformers.CONFIG_MAPPING[config["model_type"]], config)
    if named := _built_in_class(config):
        return named(parsed)
    return transformers.AutoModelForCausalLM.from_config(parsed, trust_remote_code=False)


def _remote(folder: Folder, config: Mapping[str, Any], auto_name: str, reference: str) -> Any:
    path = str(folder.fetch(["*.py"]))
    if own_config := config["auto_map"].get("AutoConfig"):
        kind: Any = get_class_from_dynamic_module(own_config, path)
        kind.register_for_auto_class()
    else:
        kind = transformers.CONFIG_MAPPING[config["model_type"]]
    parsed = parsed_config(kind, config)
    auto = getattr(transformers, auto_name, transformers.AutoModel)  # some kinds are gone
    parsed.name_or_path, parsed.auto_map[auto.__name__] = path, reference
    return auto.from_config(parsed, trust_remote_code=True)


@contextmanager
def _building(folder: Folder, tensors: Collection[str]) -> Iterator[None]:
    """Guard a constructor. Families count their parts under more names than `limits` knows."""
    made, most = count(1), _SPARE_PARAMETERS + 4 * len(tensors)

    def note(*_: Any) -> None:
        if next(made) > most:
            raise ValueError(f"it has over {most:,} tensors, far more than the files hold")

    try:
        with torch.device("meta"), register_module_parameter_registration_hook(note):
            yield
    except Exception as error:  # a bad value can surface as any type, deep in a constructor
        raise ValueError(
            f"transformers cannot build the model in {folder.path / CONFIG}: "
            f"{type(error).__name__}: {error}"
        ) from error
