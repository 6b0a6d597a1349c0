"""The files that travel with a model's weights: all but other copies of them, and clutter."""

import codecs
import json
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from vllm_blockq.checkpoint.folder import CONFIG, INDEX, Folder, read_json
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.convert.output import copies
from vllm_blockq.convert.output.exports import RECORD
from vllm_blockq.convert.output.listing import fetch_files, list_files

logger = logging.getLogger(__name__)

TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tokenizer\.model[^/]*|vocab\.(json|txt)|tekken\.json"
    r"|[^/]+\.(model|tiktoken|spm|tokenizer)"
)
_TOKENIZER_SETTINGS = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt|bpe\.codes"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
# The last two kinds are those of sentence-transformers.
_OTHER_SETTINGS = re.compile(
    r"(generation|\w*processor)_config\.json"
    r"|(modules|sentence_\w+_config|config_sentence_transformers)\.json|\d+_\w+/config\.json"
)
_TEXT = (".json", ".jinja", ".txt")
_LFS_POINTER = b"version https://git-lfs."

# blockq, vLLM, GPTQModel or onnxruntime-genai would take the checkpoint for what these describe.
_OTHER_FORMATS = (
    RECORD,
    "genai_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
)
COPIES, OTHER_FORMAT, CLUTTER = "other copies of the weights", "of another format", "clutter"
_MOST_NAMED = 12


class Companions:
    """Making one downloads the files and checks that they can be read."""

    def __init__(
        self,
        source: Folder,
        is_converted: Callable[[str], bool],
        is_foreign: Callable[[str], bool],
    ) -> None:
        """Sort the files. The checkpoint has its own form of some, and some are another tool's."""
        names, clutter = list_files(source)
        self._left_out: dict[str, list[str]] = defaultdict(list)
        wanted = []
        for name in names:
            if name == CONFIG or is_converted(name):
                continue
            if name in _OTHER_FORMATS or is_foreign(name):
                self._left_out[OTHER_FORMAT].append(name)
            elif copies.is_copy_by_name(name):
                self._left_out[COPIES].append(name)
            else:
                wanted.append(name)
        weights = list(filter(copies.is_weights, wanted))
        self.files = fetch_files(source, sorted(set(wanted) - set(weights)))
        self._add_parts(source, weights, converted=set(filter(is_converted, names)))
        self._left_out[CLUTTER] = clutter

    @classmethod
    def of(cls, source: Checkpoint) -> "Companions":
        weights = {INDEX, *(file.name for file in source.folder.weight_files)}
        records = ("recipe.yaml", "quant_log.csv") if source.method else ()
        return cls(source.folder, weights.__contains__, records.__contains__)

    def copy_to(self, target: Path) -> None:
        copy_files(self.files, target)

    def report(self) -> None:
        groups = (f"{_some(names)} ({why})" for why, names in self._left_out.items() if names)
        if text := "; ".join(groups):
            logger.warning("blockq: Left out %s.", text)

    def _add_parts(self, source: Folder, weights: list[str], converted: Collection[str]) -> None:
        """Add the weights that are no copy of the model's."""
        stems = {_stem(name) for name in converted}
        files = fetch_files(source, [name for name in weights if _stem(name) not in stems])
        stems.update(
            _stem(n) for n, file in files.items() if copies.is_copy_by_tensors(file, source)
        )
        for name in weights:
            if _stem(name) in stems:
                self._left_out[COPIES].append(name)
            else:
                self.files[name] = files[name]


def copy_files(files: Mapping[str, Path], target: Path) -> None:
    for name, file in files.items():
        copy = target / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if is_text_setting(name):
            copy.write_bytes(_clean_text(file))
            continue
        if copies.is_weights(name) or is_of_tokenizer(name):
            _require_no_pointer(file)
        shutil.copyfile(file, copy)


def is_of_tokenizer(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(name) or _TOKENIZER_SETTINGS.fullmatch(name))


def is_text_setting(name: str) -> bool:
    """Tell whether the hosts read it as text. Any other file is copied byte for byte."""
    return name.endswith(_TEXT) and bool(is_of_tokenizer(name) or _OTHER_SETTINGS.fullmatch(name))


def has_tokenizer(folder: Path) -> bool:
    """Look for a vocabulary, without which transformers encodes every text as nothing."""
    if any(_VOCABULARY.fullmatch(file.name) for file in folder.iterdir()):
        return True
    if not (folder / TOKENIZER_CONFIG).is_file():
        return False
    settings = read_json(folder / TOKENIZER_CONFIG)
    if "auto_map" in settings:  # only the model's own code knows which files it needs
        return any(folder.glob("*.py"))
    kind = tokenizer_class_from_name(str(settings.get("tokenizer_class")))
    return getattr(kind, "vocab_files_names", None) == {}  # as ByT5's, which reads bytes


def _clean_text(file: Path) -> bytes:
    """Check and normalize a text file, which would otherwise fail only when it is served."""
    content = file.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    try:
        text = content.decode()
        if file.suffix == ".json":
            json.loads(text)
    except UnicodeDecodeError:
        raise ValueError(f"{file} is truncated or is not UTF-8 text.") from None
    except (ValueError, RecursionError) as error:
        _require_no_pointer(file)
        raise ValueError(f"{file} is not valid JSON: {error}.") from None
    _require_no_pointer(file)
    return content


def _require_no_pointer(file: Path) -> None:
    with file.open("rb") as opened:
        if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{file} is only a Git LFS pointer. Fetch it with `git lfs pull`.")


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more
