"""What the export driver needs of a format."""

from abc import ABC, abstractmethod
from pathlib import Path

from vllm_blockq.export.growth import Growth


class Target(ABC):
    """Making one refuses, from the headers alone, a checkpoint that the format cannot take."""

    library: str  # that the hub should offer to open it with
    growth: Growth  # which `write` fills
    usage: str  # a part of the model card
    limits: list[str]  # sentences on what the export lacks, or where it does not run

    @abstractmethod
    def write(self, folder: Path) -> int:
        """Add the weights and config.json to the companion files, and count the weights' bytes."""
