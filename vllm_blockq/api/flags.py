"""The flags of `blockq quantize` and `blockq eval`, under their names in Python."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import torch
from pydantic import BeforeValidator, ByteSize, Field, PositiveInt

from vllm_blockq.calibration.samples import LEAST_SAMPLES
from vllm_blockq.checkpoint.shard_writer import SHARD_BYTES
from vllm_blockq.recipe import FLOAT_BITS, ActivationBits, Options, WithRecipe

MEGABYTE = 1_000_000
SAMPLES = 512


def _whole_size(size: object) -> object:
    """pydantic reads only a text's start, and would take 1,500MB for one byte."""
    if isinstance(size, str) and not re.fullmatch(r"\d+(\.\d+)? ?([kmgt]i?b)?", size, re.I):
        raise ValueError("write a size such as 18GB, 1.5GiB or 700MB")
    return size


File = Annotated[Path, Field(strict=False)]
Name = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, Path | torch.device) else v)
]
Flags = TypeVar("Flags", bound=Options)


class QuantizeFlags(WithRecipe):
    base: Name | None = None
    calibrate: bool = False
    calibration_data: File | None = None
    calibration_samples: Annotated[int, Field(ge=LEAST_SAMPLES, le=1 << 14)] | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] | None = None
    target_size: Annotated[ByteSize, BeforeValidator(_whole_size)] | None = None
    dry_run: bool = False
    revision: str | None = None
    device: Name | None = None
    shard_size: PositiveInt = SHARD_BYTES // MEGABYTE
    overwrite: bool = False
    trust_remote_code: bool = False


class EvalFlags(Options):
    text: File | None = None
    windows: PositiveInt = 8
    activation_bits: ActivationBits = FLOAT_BITS
    max_kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    breakdown: bool = False
    plot: File | None = None
    revision: str | None = None
    against_revision: str | None = None
    device: Name | None = None
    trust_remote_code: bool = False


def parse_flags(kind: type[Flags], given: Mapping[str, Any]) -> Flags:
    """Validate keyword arguments, where None stands for a flag's default."""
    for name in given:
        if name not in kind.model_fields:
            known = ", ".join(kind.model_fields)
            raise ValueError(f"There is no flag {name!r}; the flags are {known}.")
    return kind.parse({name: value for name, value in given.items() if value is not None})


def choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if name is not None and name not in choices:
        raise ValueError(f"There is no device {name!r}; the choices are {', '.join(choices)}.")
    return torch.device(name or choices[0])
