"""Which files of an output folder are a blockq checkpoint's, and so may be replaced."""

import filecmp
import os
import re
from collections.abc import Collection
from pathlib import Path

from vllm_blockq.checkpoint.folder import CONFIG, INDEX, WEIGHTS, read_config, read_json
from vllm_blockq.checkpoint.manifest import METHOD, Manifest
from vllm_blockq.convert.output.copies import is_main_weights

_WRITTEN_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_OTHER_MODELS = re.compile(r"(adapter|genai)_config\.json|adapter_model\..+|.+\.gguf")

# Version 1 does not list its files. These names mean the same in every model's folder.
_VERSION_1 = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "qwen.tiktoken",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)
_LICENCES = ("LICENSE", "NOTICE", "USE_POLICY")


def replaceable(out: Path, new: Path | None = None, incoming: Collection[str] = ()) -> set[str]:
    """List the checkpoint's files in `out`. Refuse if the `incoming` of `new` would harm others."""
    manifest = _manifest_in(out)
    own = set()
    if manifest is not None:
        listed = manifest.files
        if listed is None:
            listed = (*_version_1_files(out), *(n for n in incoming if _is_copied(out, new, n)))
        names = {Path(name).as_posix() for name in (CONFIG, *listed, *_weight_files(out))}
        own = {name for name in names if is_plain_entry(out, name)}
    elif name := other_model_in(out):
        raise _not_ours(out, f"{name}, which is no part of a blockq checkpoint")
    require_clear_way(out, own, incoming)
    return own


def other_model_in(out: Path) -> str | None:
    names = sorted(os.listdir(out))
    return next((n for n in names if is_main_weights(n) or _OTHER_MODELS.fullmatch(n)), None)


def require_clear_way(out: Path, own: set[str], incoming: Collection[str]) -> None:
    """Refuse a file that is not among `own`, and that the new ones would replace or lose to."""
    for name in sorted(set(os.listdir(out)) - own):
        # vLLM would take Mistral's files for the model, whatever lies beside them.
        if _WRITTEN_WEIGHTS.fullmatch(name) or re.fullmatch(r"consolidated.*\.safetensors", name):
            raise _in_the_way(out / name)
    for name in incoming:
        if obstacle := _obstacle_above(out, name):
            raise _in_the_way(obstacle)
        if name not in own and os.path.lexists(out / name):
            raise _in_the_way(out / name)


def _manifest_in(out: Path) -> Manifest | None:
    """Read a manifest from the config alone, so that damaged weights can be replaced."""
    if not os.path.lexists(out / CONFIG):
        return None
    if not (out / CONFIG).is_file():
        raise _in_the_way(out / CONFIG)
    try:
        settings = read_config(out / CONFIG).get("quantization_config")
        if isinstance(settings, dict) and settings.get("quant_method") == METHOD:
            return Manifest.parse(settings)
    except ValueError as error:
        raise ValueError(f"blockq cannot tell which files in {out} to replace. {error}") from None
    raise _not_ours(out, f"a {CONFIG} that is not a blockq checkpoint's")


def _version_1_files(out: Path) -> list[str]:
    return [file.relative_to(out).as_posix() for name in _VERSION_1 for file in out.glob(name)]


def _weight_files(out: Path) -> list[str]:
    """Name those that a reader would open, as a checkpoint may have been sharded anew."""
    if (out / WEIGHTS).is_file() or not (out / INDEX).is_file():
        return [WEIGHTS]
    try:
        shards = map(str, read_json(out / INDEX)["weight_map"].values())
    except (AttributeError, KeyError, ValueError):  # a damaged index can be replaced too
        return [INDEX]
    return [INDEX, *filter(_WRITTEN_WEIGHTS.fullmatch, shards)]


def _is_copied(out: Path, new: Path | None, name: str) -> bool:
    """Tell what version 1 copied. A script or licence may be the user's, and stays if it can."""
    if new is None or not (out / name).is_file():
        return False
    return name.startswith(_LICENCES) or filecmp.cmp(out / name, new / name, shallow=False)


def is_plain_entry(out: Path, name: str) -> bool:
    path = out / name
    return not _obstacle_above(out, name) and os.path.lexists(path) and not path.is_dir()


def _obstacle_above(out: Path, name: str) -> Path | None:
    """Find what is in a subfolder's place: a link there leads outside the checkpoint."""
    folders = (out / folder for folder in Path(name).parents[:-1])
    return next((f for f in folders if f.is_symlink() or (f.exists() and not f.is_dir())), None)


def _not_ours(out: Path, content: str) -> ValueError:
    return ValueError(
        f"{out} holds {content}. --overwrite replaces only a blockq checkpoint, so name another "
        "folder."
    )


def _in_the_way(path: Path) -> ValueError:
    return ValueError(
        f"{path} is in the way of the new checkpoint, and is no file of an old one. Move it, or "
        "name another folder."
    )
