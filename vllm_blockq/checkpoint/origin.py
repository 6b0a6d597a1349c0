"""What a checkpoint records of where it came from. It holds no local path and no user's text."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt

HUB_NAME = r"[\w.-]{1,96}(/[\w.-]{1,96})?"
COMMIT = r"[0-9a-f]{40}"


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")


class CalibrationRecord(_Record):
    data: Literal["self-written", "user"]
    samples: PositiveInt
    sample_tokens: PositiveInt
    seed: int
    kl_without: FiniteFloat  # from the float model, on held-out samples
    kl_with: FiniteFloat
    kept: bool  # false if the uncalibrated weights were better, and were stored
    target_size: PositiveInt | None = None  # the bytes that the formats were chosen for

    @property
    def kl(self) -> float:
        """Give that of the weights that were stored."""
        return self.kl_with if self.kept else self.kl_without

    def in_words(self) -> str:
        text = "the user's text" if self.data == "user" else "text that the model wrote"
        outcome = "" if self.kept else " The uncalibrated weights were kept."
        if self.target_size:
            outcome += f" The formats were chosen to fit {self.target_size:,} bytes."
        return (
            f"{self.samples:,} samples of {self.sample_tokens:,} tokens of {text}, with seed "
            f"{self.seed}. Held-out KL divergence: {self.kl_with:.4f} with calibration, and "
            f"{self.kl_without:.4f} without.{outcome}"
        )


class Origin(_Record):
    source: Annotated[str, Field(pattern=f"^{HUB_NAME}$")] | None
    revision: Annotated[str, Field(pattern=f"^{COMMIT}$")] | None
    blockq_version: Annotated[str, Field(pattern=r"^[\w.+!-]{1,64}$")] | None
    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]{16}(-[0-9a-f]{16}){2}$")] | None
    calibration: CalibrationRecord | None

    def source_in_words(self) -> str:
        if self.source is None:
            return "a local model"
        return f"{self.source} at revision {self.revision}" if self.revision else self.source
