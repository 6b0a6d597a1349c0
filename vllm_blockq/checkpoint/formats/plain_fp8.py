"""FP8 as vLLM, transformers, DeepSeek and FBGEMM spell it. `fp8.py` has the tensors."""

from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.base import Checkpoint, SourceFormat
from vllm_blockq.checkpoint.formats.decoded import DecodedCheckpoint
from vllm_blockq.checkpoint.formats.fp8 import ROW, TENSOR, Tile
from vllm_blockq.checkpoint.formats.settings import Settings


class PlainFp8(SourceFormat):
    def __init__(self, settings: Settings) -> None:
        sides = settings.get("weight_block_size")
        self._tiles = [TENSOR, ROW] if sides is None else [Tile.parse("weight_block_size", sides)]

    def fp8_tiles(self, module: str) -> list[Tile]:
        return self._tiles

    def open(self, folder: Folder, method: str) -> Checkpoint:
        checkpoint = DecodedCheckpoint(folder, method, self)
        if not checkpoint.folder.decoders:
            raise ValueError(
                f"config.json says that {folder.name} is quantized with {method}, and it holds no "
                "FP8 tensor."
            )
        checkpoint.complete({}, {})
        return checkpoint
