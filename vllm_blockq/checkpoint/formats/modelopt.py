"""NVIDIA's ModelOpt, in FP8 and NVFP4. `fp8.py` and `fp4.py` have the tensors.

config.json has the settings, or an older hf_quant_config.json has them under `quantization`.
"""

from reprlib import repr as brief

from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.foreign import CodeFormat
from vllm_blockq.checkpoint.formats.fp4 import Fp4
from vllm_blockq.checkpoint.formats.fp8 import MX_BLOCK, ROW, TENSOR, Tile
from vllm_blockq.checkpoint.formats.parts import Parts
from vllm_blockq.checkpoint.formats.settings import Settings, section

_TILES = {
    "FP8": TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": ROW,
    "FP8_PB_WO": Tile(128, 128),
    "MXFP8": MX_BLOCK,
}
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_GLOBAL = "weight_scale_2"


class ModelOpt(CodeFormat):
    SUFFIXES = (_GLOBAL,)  # the others are FP8's too

    def __init__(self, settings: Settings) -> None:
        settings = {**settings, **section(settings, "quantization")}
        algorithms = [settings["quant_algo"]]
        if str(settings["quant_algo"]).upper() == "MIXED_PRECISION":
            layers = section(settings, "quantized_layers")
            algorithms = [section(layers, n)["quant_algo"] for n in layers] or [*_TILES, *_NVFP4]
        self._algorithms = set(map(_known, algorithms))
        _require_fp8_cache(settings)

    def fp8_tiles(self, module: str) -> list[Tile]:
        return [tile for algorithm, tile in _TILES.items() if algorithm in self._algorithms]

    def modules(self, folder: Folder) -> dict[str, Parts]:
        if any(tensor.endswith(f"_{_GLOBAL}") for tensor in folder.headers):
            raise ValueError("its experts are stacks in NVFP4, which blockq does not read")
        modules = {}
        for name in super().modules(folder):
            tensors = {suffix: f"{name}.{suffix}" for suffix in ("weight", "weight_scale", _GLOBAL)}
            modules[name] = Parts(
                folder, name, {suffix: t for suffix, t in tensors.items() if t in folder.headers}
            )
        return modules

    def reader(self, parts: Parts) -> Fp4:
        if self._algorithms.isdisjoint(_NVFP4):
            raise ValueError("its tensors are those of NVFP4, and its settings do not say so")
        return Fp4("weight", "weight_scale", _GLOBAL)


def _known(algorithm: object) -> str:
    if (name := str(algorithm).upper()) not in (known := (*_TILES, *_NVFP4)):
        raise ValueError(
            f"its quant_algo is {brief(algorithm)}, and blockq reads {', '.join(known)}"
        )
    return name


def _require_fp8_cache(settings: Settings) -> None:
    """vLLM takes the cache's type from these settings, and only FP8 would get its scales."""
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo") or "FP8"
    if isinstance(scheme, dict) and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8):
        return
    if str(scheme).upper() != "FP8":
        raise ValueError(f"its KV cache is {brief(scheme)}, and blockq has scales for FP8 alone")
