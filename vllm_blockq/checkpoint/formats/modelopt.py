"""NVIDIA's ModelOpt, in FP8. `fp8.py` has the tensors.

config.json has the settings, or an older hf_quant_config.json has them under `quantization`.
"""

from reprlib import repr as brief

from vllm_blockq.checkpoint.formats.decoded import Fp8Format
from vllm_blockq.checkpoint.formats.fp8 import MX_BLOCK, ROW, TENSOR, Tile
from vllm_blockq.checkpoint.formats.settings import Settings, section

_TILES = {
    "FP8": TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": ROW,
    "FP8_PB_WO": Tile(128, 128),
    "MXFP8": MX_BLOCK,
}


class ModelOpt(Fp8Format):
    def __init__(self, settings: Settings) -> None:
        settings = {**settings, **section(settings, "quantization")}
        algorithms = [settings["quant_algo"]]
        if str(settings["quant_algo"]).upper() == "MIXED_PRECISION":
            layers = section(settings, "quantized_layers")
            algorithms = [section(layers, name)["quant_algo"] for name in layers] or [*_TILES]
        self._tiles = {_tile_of(algorithm) for algorithm in algorithms}
        _require_fp8_cache(settings)

    def fp8_tiles(self, module: str) -> set[Tile]:
        return self._tiles


def _tile_of(algorithm: object) -> Tile:
    if (tile := _TILES.get(str(algorithm).upper())) is None:
        raise ValueError(
            f"its quant_algo is {brief(algorithm)}, and blockq reads {', '.join(_TILES)}"
        )
    return tile


def _require_fp8_cache(settings: Settings) -> None:
    """vLLM takes the cache's type from these settings, and only FP8 would get its scales."""
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo") or "FP8"
    if isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8):
        return
    if str(scheme).upper() != "FP8":
        raise ValueError(f"its KV cache is {brief(scheme)}, and blockq has scales for FP8 alone")
