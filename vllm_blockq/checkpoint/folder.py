"""A Hugging Face model folder of any kind: its config, and its tensors, read one at a time."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from torch import Tensor

from vllm_blockq.checkpoint.limits import MOST_CONFIG_BYTES, require_within_limits
from vllm_blockq.checkpoint.shards import (
    Damaged,
    Extent,
    Header,
    ShardReader,
    extents_in,
    read_runs,
)

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_ANY_WEIGHTS = "*.safetensors"
_MOST_JSON_BYTES = 500_000_000  # the index of a million modules


@dataclass(frozen=True)
class Decoder(ABC):
    """Makes a float model's tensor of one that has its shape, and scales beside it."""

    dtype: torch.dtype
    scales: str

    @abstractmethod
    def decode(self, codes: Tensor) -> Tensor: ...


class Folder:
    """Opening one reads the config and the safetensors headers, and no weight."""

    _FETCHED_FIRST: tuple[str, ...] = (CONFIG, WEIGHTS, INDEX)

    def __init__(self, model: str | Path, revision: str | None = None) -> None:
        """Open a folder, or a model on the hub, whose weights are then downloaded."""
        self.name = str(model)
        self.revision = revision
        self.path = self.fetch(self._FETCHED_FIRST)
        if not (self.path / CONFIG).is_file():
            require_target(self.path / CONFIG)
            self._refuse_gguf()
            raise ValueError(f"{self.name} has no {CONFIG}, so it is not a Hugging Face model.")
        self.config = read_config(self.path / CONFIG)
        self._places = self._as_stored = dict(self._find_tensors())
        self.headers = {name: extent.header for name, extent in self._places.items()}
        self.weight_files = {extent.path for extent in self._places.values()}
        self.decoders: Mapping[str, Decoder] = {}
        self._reader = ShardReader()
        self._checksums: Mapping[str, str] = {}

    def read(self, tensor: str, part: tuple[int | slice, ...] | None = None) -> Tensor:
        """Read a tensor, or of one that has no checksum the run of bytes that `part` indexes."""
        if part is None:
            return self.read_all([tensor])[0]
        return self._reader.read([self._extent(tensor).part(part)], hashes=False)[0][0]

    def decode(self, tensor: str, device: torch.device) -> Tensor:
        """Read one of `decoders`, and decode it on a device."""
        return self.decoders[tensor].decode(self.read(tensor, part=()).to(device))

    def read_runs(self, tensor: str, starts: Sequence[int], length: int) -> Tensor:
        """Sample the flattened tensor, unchecked: `length` values from each of `starts`."""
        return read_runs(self._extent(tensor), starts, length)

    def read_all(self, tensors: Sequence[str]) -> list[Tensor]:
        read = self._reader.read([self._extent(t) for t in tensors], bool(self._checksums))
        for tensor, (_, checksum) in zip(tensors, read, strict=True):
            if checksum != self._checksums.get(tensor, checksum):
                raise self.damaged(tensor, "does not match its checksum")
        return [
            self.decoders[tensor].decode(values) if tensor in self.decoders else values
            for tensor, (values, _) in zip(tensors, read, strict=True)
        ]

    def stored_headers(self, tensor: str) -> list[Header]:
        """List what the files hold of a tensor: itself, and the scales of one that is decoded."""
        decoder = self.decoders.get(tensor)
        scales = [self._as_stored[decoder.scales].header] if decoder else []
        return [self._places[tensor].header, *scales]

    def damaged(self, tensor: str, symptom: str) -> Damaged:
        return Damaged(
            f"{self._places[tensor].path} is damaged or was edited: {tensor} {symptom}. "
            "Download or copy the checkpoint again."
        )

    def verifying(self, checksums: Mapping[str, str]) -> Self:
        """Give a view whose `read` checks each of these tensors."""
        view = copy.copy(self)
        view._checksums = checksums
        return view

    def without(self, tensors: Iterable[str]) -> Self:
        view, hidden = copy.copy(self), set(tensors)
        view.headers = {name: each for name, each in self.headers.items() if name not in hidden}
        return view

    def decoding(self, decoders: Mapping[str, Decoder]) -> Self:
        """Give a view whose `read` decodes these tensors, and that lacks their scales."""
        view = self.without(decoder.scales for decoder in decoders.values())
        view.decoders = decoders
        for name, decoder in decoders.items():
            view.headers[name] = self.headers[name]._replace(dtype=decoder.dtype)
        return view

    def renamed(self, rename: Callable[[str], str]) -> Self:
        view = copy.copy(self)
        view.decoders = {rename(name): decoder for name, decoder in self.decoders.items()}
        view.headers, view._places = {}, {}
        for name, header in self.headers.items():
            if (new := rename(name)) in view.headers:
                raise ValueError(f"{self.name} holds the tensor {new} under two names.")
            view.headers[new], view._places[new] = header, self._places[name]
        return view

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Give the folder. If it comes from the hub, download the files that match into it."""
        path = Path(self.name)
        if path.is_dir():
            return path
        if path.exists():
            self._refuse_gguf()
            raise ValueError(f"{self.name} is a file. Name the model's folder.")
        try:
            wanted = list(patterns)
            return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=wanted))
        except HFValidationError:
            self._refuse_gguf()  # as in MODEL-GGUF:Q4_K_M
            raise ValueError(f"There is no folder {self.name}.") from None
        except OSError as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"There is no folder {self.name}, and the hub did not give that model: {cause}"
            ) from None

    def _find_tensors(self) -> Iterator[tuple[str, Extent]]:
        listed, found = self._listed_tensors(), set()
        if listed:
            self.fetch(sorted(set(listed.values())))
        for file in sorted(set(listed.values())) or [self._only_file()]:
            if not (path := self.path / file).is_file():
                require_target(path)
                raise ValueError(f"{path} is missing, and {INDEX} lists it.")
            for name, extent in extents_in(path).items():
                if name in found:
                    raise ValueError(f"{path} holds the tensor {name}, and so does another file.")
                found.add(name)
                yield name, extent
        if missing := listed.keys() - found:
            name = min(missing)
            raise ValueError(f"{listed[name]} lacks the tensor {name}, which {INDEX} lists.")

    def _extent(self, tensor: str) -> Extent:
        return self._places[tensor]

    def _listed_tensors(self) -> dict[str, str]:
        """Map each tensor to its shard, if any. As in transformers, a single file wins."""
        if (self.path / WEIGHTS).is_file() or not (self.path / INDEX).is_file():
            return {}
        files = read_json(self.path / INDEX).get("weight_map")
        if not files or not isinstance(files, dict):
            raise ValueError(f"{self.path / INDEX} has no weight_map.")
        for file in files.values():
            if not isinstance(file, str) or Path(file).name != file:
                raise ValueError(f"{self.path / INDEX} names {file!r}, which is not in its folder.")
        return files

    def _only_file(self) -> str:
        """Find the one weights file, which AutoGPTQ names like gptq_model-4bit-128g."""
        if (self.path / WEIGHTS).is_file():
            return WEIGHTS
        require_target(self.path / WEIGHTS)
        require_target(self.path / INDEX)
        found = self.fetch([_ANY_WEIGHTS]).glob(_ANY_WEIGHTS)
        files = sorted(file.name for file in found if not file.name.startswith(("adapter", ".")))
        if len(files) == 1:
            return files[0]
        if not files:
            self._refuse_gguf()
        advice = (
            f"It is not clear which of {', '.join(files[:3])} hold the model."
            if files
            else "blockq loads no pickle, such as pytorch_model.bin: save the model as "
            "safetensors first."
        )
        raise ValueError(f"{self.name} has neither {WEIGHTS} nor {INDEX}. {advice}")

    def _refuse_gguf(self) -> None:
        """Name what a model without safetensors is. Of one on the hub, only the name tells."""
        path = Path(self.name)
        if any(path.glob("*.gguf")) if path.is_dir() else "gguf" in path.name.lower():
            raise ValueError(
                f"{self.name} is in llama.cpp's GGUF format, which blockq does not read. Name the "
                "safetensors model that it was made from."
            )


def require_target(path: Path) -> None:
    """Refuse a dangling link, as a copied hub snapshot has, which would pass for no file."""
    try:
        path.stat()
    except FileNotFoundError:
        if path.is_symlink():
            raise ValueError(
                f"{path} is a link to {path.readlink()}, which does not exist."
            ) from None


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path, MOST_CONFIG_BYTES)
    require_within_limits(config)
    return config


def read_json(path: Path, most_bytes: int = _MOST_JSON_BYTES) -> dict[str, Any]:
    if path.stat().st_size > most_bytes:
        raise ValueError(f"{path} is larger than {most_bytes // 10**6} MB, which is the limit.")
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be read.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} does not hold a JSON object.")
    return value


def write_json(file: Path, value: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
