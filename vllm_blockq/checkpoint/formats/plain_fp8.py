"""FP8 as vLLM, transformers, DeepSeek and FBGEMM spell it. `fp8.py` has the tensors."""

from vllm_blockq.checkpoint.formats.decoded import Fp8Format
from vllm_blockq.checkpoint.formats.fp8 import ROW, TENSOR, Tile
from vllm_blockq.checkpoint.formats.settings import Settings


class PlainFp8(Fp8Format):
    def __init__(self, settings: Settings) -> None:
        sides = settings.get("weight_block_size")
        self._tiles = [TENSOR, ROW] if sides is None else [Tile.parse("weight_block_size", sides)]

    def fp8_tiles(self, module: str) -> list[Tile]:
        return self._tiles
