"""A model on the hub, of which only the headers are downloaded until a tensor is read."""

from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import get_safetensors_metadata, is_offline_mode
from huggingface_hub.errors import NotASafetensorsRepoError

from vllm_blockq.checkpoint.folder import CONFIG, Folder
from vllm_blockq.checkpoint.shards import Extent, data_in, header_of


class UnfetchedFolder(Folder):
    _FETCHED_FIRST = (CONFIG,)

    def _find_tensors(self) -> Iterator[tuple[str, Extent]]:
        try:
            files = get_safetensors_metadata(self.name, revision=self.revision).files_metadata
        except NotASafetensorsRepoError:
            self._refuse_gguf()
            raise ValueError(f"{self.name} has no safetensors under their usual names.") from None
        for file, metadata in files.items():
            for name, tensor in metadata.tensors.items():
                header = header_of(name, tensor.shape, tensor.dtype)
                yield name, Extent(self.path / file, (0, 0), tensor.data_offsets[0], header)

    def _extent(self, tensor: str) -> Extent:
        extent = super()._extent(tensor)
        if not extent.path.is_file():
            self.fetch([extent.path.name])
        stamp, start = data_in(extent.path)
        return extent._replace(stamp=stamp, offset=start + extent.offset)


def open_lazily(model: str, revision: str | None) -> Folder:
    return (Folder if Path(model).exists() or is_offline_mode() else UnfetchedFolder)(
        model, revision
    )
