"""What linear layers and tables have in common."""

from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearMethodBase

from blockq_kernels import PackedMatrix, linear
from blockq_kernels.format import Format
from blockq_kernels.layout import Layout

logger = init_logger("vllm.blockq")


class PackedMethod(LinearMethodBase):
    """Runs one layer whose `weight` is a float on the meta device, and packed bytes once loaded."""

    uses_meta_device = True
    layout: Layout  # of `weight`

    def __init__(self, format: Format, dummy: bool) -> None:
        self.format = format
        self.dummy = dummy

    def matrix(self, layer: nn.Module) -> PackedMatrix:
        return PackedMatrix(layer.weight, self.layout)  # type: ignore[arg-type]

    def matrices(self, layer: nn.Module) -> list[PackedMatrix]:
        """All that the layer holds, one below another."""
        return [self.matrix(layer)]

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # Seeing a `weight` of bytes, MLA leaves its input in the cache's type, such as FP8.
        if x.dtype != self.layout.scale_dtype:
            x = x.to(self.layout.scale_dtype)
        return linear(x, self.matrix(layer), bias, activation_bits=self.layout.activation_bits)


def method_of(module: object) -> object:
    """A module's own quantization method, and not that of a layer which it wraps."""
    return vars(module).get("quant_method")


def output_of(layer: nn.Module, x: Tensor) -> Tensor:
    """Call one of vLLM's linear layers, which may return its bias too."""
    y: Tensor = layer(x)[0] if layer.return_bias else layer(x)
    return y


def is_reloaded(weight: Tensor) -> bool:
    """Tell a weight that a reload has made again in float. A left-out layer's has no memory."""
    return weight.is_floating_point() and not weight.is_meta


def warn_of_fillers() -> None:
    logger.warning_once(
        "blockq: tensor parallelism cuts some layers across a column order, or off a multiple of "
        "16 columns. Their shards keep every weight, in blocks of 16 that zeros fill up, which "
        "costs memory and time. Pipeline parallelism cuts no layer.",
        scope="process",
    )
