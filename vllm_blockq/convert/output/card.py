"""The model card: ours, with the metadata of the source's, which is kept whole beside it."""

import codecs
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData, RepoCard

from vllm_blockq.checkpoint.manifest import METHOD, MatrixHeader
from vllm_blockq.checkpoint.origin import Origin

logger = logging.getLogger(__name__)

README = "README.md"
_SOURCE_PREFIX = "SOURCE_"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_BEFORE_KEY = re.compile(r"(?<=\n)(?=[^\s#-])")
# The source's own parents and scores, which would pass for this checkpoint's.
_OF_THE_SOURCE = ("base_model", "base_model_relation", "model-index", "eval_results")
# Tags that name a format, which an export may not have.
_OF_THE_CHECKPOINT = (METHOD, "compressed-tensors", "onnx", "safetensors", "transformers.js")


class Card:
    def __init__(self) -> None:
        self._source_card: str | None = None
        self._metadata: dict[str, Any] = {}

    def reserve(self, folder: Path) -> None:
        """Move the source's card aside in the new folder, and take its name until `write`."""
        # On some file systems, names that differ only in case are one file.
        for path in sorted(p for p in folder.iterdir() if p.name.lower() == README.lower()):
            taken, name = {each.name.lower() for each in folder.iterdir()}, path.name
            while name.lower() in taken:
                name = _SOURCE_PREFIX + name
            if path.is_file() and self._source_card is None:
                self._source_card, self._metadata = name, _metadata_of(path.read_bytes())
            path.rename(folder / name)
        (folder / README).touch()

    def write(self, folder: Path, origin: Origin, modules: Mapping[str, MatrixHeader]) -> None:
        tags = _tags_of(self._metadata)
        text = _text(origin, modules.values(), self._source_card)
        self._save(folder, origin.source, text, tags=tags if METHOD in tags else [*tags, METHOD])

    def _save(self, folder: Path, source: str | None, text: str, **changes: Any) -> None:
        metadata = {k: v for k, v in self._metadata.items() if k not in _OF_THE_SOURCE}
        metadata |= {"base_model": source, "base_model_relation": "quantized", **changes}
        card = ModelCard(f"---\n{{}}\n---\n\n{text}")
        card.data = ModelCardData()
        for key, value in metadata.items():  # the constructor would reshape some
            card.data[key] = value
        card.save(folder / README)


class ExportCard(Card):
    """Takes the place of the checkpoint's card, which tells of the plugin and its format."""

    def reserve(self, folder: Path) -> None:
        old = folder / README
        metadata = _metadata_of(old.read_bytes()) if old.is_file() else {}
        if METHOD not in _tags_of(metadata):  # version 1 has the source's own
            return super().reserve(folder)
        self._metadata = metadata
        if (folder / (_SOURCE_PREFIX + README)).is_file():
            self._source_card = _SOURCE_PREFIX + README

    def write_for(
        self, folder: Path, origin: Origin | None, format: str, library: str, sections: str
    ) -> None:
        source = origin.source if origin else None
        own = self._source_card
        text = (
            f"# {source or 'A model'}, quantized, in the {format} format\n\n"
            f"{_linked(origin)}, quantized with blockq and exported to run without it."
            + (f" Its own card is [{own}]({own})." if own else "")
            + f"\n\n{sections}\n"
        )
        tags = [tag for tag in _tags_of(self._metadata) if tag not in _OF_THE_CHECKPOINT]
        self._save(folder, source, text, tags=[*tags, format], library_name=library)


def _tags_of(metadata: Mapping[str, Any]) -> list[Any]:
    tags = metadata.get("tags", [])
    return tags if isinstance(tags, list) else [tags]


def _metadata_of(content: bytes) -> dict[str, Any]:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if not (block := _FRONT_MATTER.match(text := re.sub(r"\r\n?", "\n", text))):
        if text.lstrip().startswith("---"):
            logger.warning(
                "blockq: The metadata of the source's %s has no end, so ours lacks it.", README
            )
        return {}
    if (metadata := _parsed(block[1])) is None:
        logger.warning(
            "blockq: The metadata of the source's %s is malformed, so ours has only the entries "
            "that can be read.",
            README,
        )
        entries = filter(None, map(_parsed, _BEFORE_KEY.split(block[1])))
        metadata = {key: value for entry in entries for key, value in entry.items()}
    # PyYAML takes Norwegian's code for a boolean, where the hub does not.
    if isinstance(languages := metadata.get("language"), list):
        metadata["language"] = ["no" if each is False else each for each in languages]
    elif languages is False:
        metadata["language"] = "no"
    return metadata


def _parsed(yaml: str) -> dict[str, Any] | None:
    try:
        return RepoCard(f"---\n{yaml}\n---\n").data.to_dict()
    except Exception:  # bad YAML can surface as any type
        return None


def _linked(origin: Origin | None) -> str:
    if origin is None or not origin.source:
        return "A local model"
    revision = f" at revision `{origin.revision}`" if origin.revision else ""
    return f"[{origin.source}](https://huggingface.co/{origin.source}){revision}"


def _text(origin: Origin, modules: Collection[MatrixHeader], source_card: str | None) -> str:
    maker = " ".join(filter(None, (METHOD, origin.blockq_version)))
    own = f" Its own card is [{source_card}]({source_card})." if source_card else ""
    against = f"--against {origin.source if origin.source and origin.fingerprint else 'MODEL'}"
    if origin.revision and origin.fingerprint:
        against += f" --against-revision {origin.revision}"
    return f"""\
# {origin.source or "A model"}, quantized with blockq

{_linked(origin)}, stored in block-quantized weights by {maker}.{own}

## Serving

With the `vllm-blockq` plugin installed, and this checkpoint's folder or name as `PATH`:

```sh
vllm serve PATH
```

In transformers, run `import vllm_blockq.hf` before `from_pretrained`.

## Format

{_formats(modules)}

## Quality

{_quality(origin)}

To measure a causal language model against its float original, on a text of your own:

```sh
blockq eval PATH {against} --text FILE
```
"""


def _formats(modules: Collection[MatrixHeader]) -> str:
    if not modules:
        return "Every tensor is in float."
    weights: Counter[str] = Counter()
    for module in modules:
        format = module.format
        zeros, rank = "no" if format.symmetric else "yes", format.rank or "none"
        bits = f"{format.bits} ({format.kind.upper()})" if format.is_fp4 else format.bits
        cells = f"| {bits} | {format.block_size} | {zeros} | {rank} |"
        weights[cells] += module.rows * module.columns
    rows = (f"{cells} {count:,} |" for cells, count in weights.most_common())
    head = "| Bits | Block size | Zero points | Rank of the correction | Weights |"
    rest = "All other tensors are in float. `blockq inspect PATH` lists each module."
    return "\n".join((head, "|--:|--:|---|--:|--:|", *rows, "", rest))


def _quality(origin: Origin) -> str:
    if (record := origin.calibration) is None:
        return "blockq did not calibrate this checkpoint, and its KL divergence was not measured."
    return (
        f"The KL divergence from the float model is **{record.kl:.4f}** nats a token, on held-out "
        f"samples of the calibration text. Other text may give another figure.\n\n"
        f"Calibration used {record.in_words()}"
    )
