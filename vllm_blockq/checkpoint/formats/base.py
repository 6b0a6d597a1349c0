"""What every checkpoint offers its readers, and what a source format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, pairwise
from logging import Logger

import torch
from torch import Tensor

from blockq_kernels import QuantizedMatrix
from vllm_blockq import audit
from vllm_blockq.checkpoint.folder import Folder
from vllm_blockq.checkpoint.formats.fp8 import Tile
from vllm_blockq.checkpoint.formats.settings import Settings, float_config
from vllm_blockq.checkpoint.manifest import METHOD, Manifest, MatrixHeader
from vllm_blockq.checkpoint.shards import Header


class Checkpoint:
    """Quantized modules and float tensors, under the float model's names, each read on request.

    This class itself reads a float checkpoint. A format of codes fills `manifest` and overrides
    `matrix`. One that decodes to floats gives its folder a `Decoder` for each.
    """

    def __init__(self, folder: Folder, method: str | None = None, tie: bool | None = None) -> None:
        """Open a folder. `tie`, unless None, replaces the config's `tie_word_embeddings`."""
        self.folder = folder
        self.method = method  # the `quant_method`; None is float
        self.config = float_config(folder.config, tie)
        self.floats: dict[str, Header] = folder.headers
        self.manifest = Manifest({}, tied_table=None, options={})
        self.dropped: Sequence[str] = ()  # the tensors that only quantized activations need
        self.of_7_bits: Collection[str] = ()  # the modules that are held in 8

    @property
    def modules(self) -> Mapping[str, MatrixHeader]:
        return self.manifest.modules

    @property
    def is_original(self) -> bool:
        """Tell a checkpoint in float, FP8 or FP4, which may be the only form of its model."""
        return all(m.format.is_fp4 and self.method != METHOD for m in self.modules.values())

    def matrix(self, name: str) -> QuantizedMatrix:
        """Read one of `modules`, to the CPU."""
        raise KeyError(name)

    def matrices(self, names: Iterable[str]) -> Iterator[QuantizedMatrix]:
        """Yield each module while the next is read and checked, which hides the time of both."""
        with ThreadPoolExecutor(1) as pool:
            reads = (pool.submit(self.matrix, name) for name in names)
            for read, _ in pairwise(chain(reads, [Future()])):
                yield read.result()

    def tensor(self, name: str) -> Tensor:
        """Read one of `floats`, to the CPU."""
        return self.folder.read(name)

    def column_order(self, name: str) -> Tensor:
        """Read the act-order permutation of a module whose format is `reordered`."""
        order = self.matrix(name).column_order
        assert order is not None
        return order

    def headers(self, name: str) -> list[Header]:
        """List the tensors that store one of `modules`."""
        raise KeyError(name)

    def float_headers(self) -> dict[str, Header]:
        """List the tensors of the float model, with each quantized matrix as [N, K]."""
        return self.floats | {
            f"{name}.weight": Header((module.rows, module.columns), torch.float16)
            for name, module in self.modules.items()
        }

    def follows_recipe(self, modules: Iterable[str]) -> bool:
        """Tell whether a layer of these modules is quantized by the options, as a table always is.

        Beside a tool's codes, only FP8 is: a float there was left so on purpose.
        """
        decoders = self.folder.decoders
        return not self.modules or all(m in decoders or f"{m}.weight" in decoders for m in modules)

    def warn_of_changes(self, logger: Logger) -> None:
        if self.of_7_bits:
            logger.warning(
                "blockq: %d modules of 7 bits, such as %s, keep their values and take 8 bits.",
                *(len(self.of_7_bits), min(self.of_7_bits)),
            )
        if self.dropped:
            logger.warning(
                "blockq: %d scales of activations, such as %s, are dropped: only the weights carry "
                "over.",
                *(len(self.dropped), min(self.dropped)),
            )

    def is_filler(self, tensor: str) -> bool:
        """Tell one of `floats` that a tool has added, and that a model may have no place for."""
        return False

    def verify(self) -> None:
        """Read every tensor, and refuse what no model could load in any type."""
        self.verify_floats()
        for name in self.modules:
            audit.require_in_range(name, self.matrix(name).to(dtype=torch.float32))

    def verify_floats(self) -> None:
        for name in self.floats:
            audit.require_finite(name, self.tensor(name))


class SourceFormat(ABC):
    """Another tool's format. A `ValueError` from its constructor holds only the cause."""

    has_fp8_cache = True  # so that any scales of keys and values are for one

    @abstractmethod
    def __init__(self, settings: Settings) -> None:
        """Refuse whatever in a `quantization_config` does not carry over."""

    @abstractmethod
    def open(self, folder: Folder, method: str) -> Checkpoint: ...

    def fp8_tiles(self, module: str) -> Collection[Tile]:
        """List what may share a scale if a module is in FP8. The scales' shape tells which does."""
        return ()

    def tie(self, tensors: Collection[str]) -> bool | None:
        """Say what `tie_word_embeddings` must be for these tensors. None leaves it as it is."""
        return None
