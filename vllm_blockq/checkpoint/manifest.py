"""The `quantization_config` of a blockq checkpoint: which modules it stores quantized, and how."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from blockq_kernels.format import MAX_RANK, Format
from vllm_blockq.checkpoint import ranges
from vllm_blockq.checkpoint.origin import Origin
from vllm_blockq.recipe import Bits, BlockSize

METHOD = "blockq"
FORMAT_VERSION = 2
MOST_MODULES = 1_000_000
MOST_NAME_CHARACTERS = 300
_MOST_SIDE = 2**31 - 1
_WIDTHS_OF_VERSION_1 = (2, 4, 8)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")


@dataclass(frozen=True)
class MatrixHeader:
    """What is known of a matrix before it is read. Its rows are outputs or tokens."""

    rows: int
    columns: int
    format: Format

    def entry(self) -> "Entry":
        format = asdict(self.format)
        format["column_order"] = format.pop("reordered")
        return Entry(rows=self.rows, columns=self.columns, **format)


class Entry(_Strict):
    """A module as config.json spells it, which changes only with the format's version."""

    rows: Annotated[int, Field(gt=0, le=_MOST_SIDE)]
    columns: Annotated[int, Field(gt=0, le=_MOST_SIDE)]
    bits: Bits
    block_size: BlockSize
    symmetric: bool
    rank: Annotated[int, Field(ge=0, le=MAX_RANK)] = 0
    column_order: bool = False
    kind: Literal["int", "mxfp4", "nvfp4"] = "int"

    def header(self) -> MatrixHeader:
        format = Format(
            self.bits, self.block_size, self.symmetric, self.rank, self.column_order, self.kind
        )
        return MatrixHeader(self.rows, self.columns, format)


class _Version1(_Strict):
    quant_method: str
    format_version: int
    tied_table: str | None
    options: dict[str, Any] = {}
    modules: dict[str, Entry]


class _Version2(_Version1):
    files: list[str]
    origin: Origin | None = None
    cache_scales: dict[
        Annotated[str, Field(pattern=r"\.[qkv]_scale$")],
        Annotated[float, Field(gt=0, allow_inf_nan=False)],
    ] = {}


@dataclass(frozen=True)
class Manifest:
    modules: Mapping[str, MatrixHeader]  # by whole name; whatever is not here is stored in float
    tied_table: str | None  # the embedding, quantized or not, that is also the head
    options: Mapping[str, Any]  # the recipe that made it, as a record: only `modules` binds
    files: tuple[str, ...] | None = None  # all its own but config.json; version 1 does not say
    version: int = FORMAT_VERSION
    origin: Origin | None = None
    cache_scales: Mapping[str, float] = field(default_factory=dict)  # for an FP8 KV cache

    @classmethod
    def parse(cls, config: object) -> Self:
        """Parse the value of `quantization_config`."""
        version = _version_of(config)
        try:
            stored = (_Version1 if version == 1 else _Version2).model_validate(config)
        except ValidationError as error:
            fault = error.errors()[0]
            place = " > ".join(str(key)[:MOST_NAME_CHARACTERS] for key in fault["loc"])
            raise _invalid(f"{place}: {fault['msg'].removeprefix('Value error, ')}") from None
        try:
            modules = _unfolded(stored.modules, version)
            require_whole_cache_scales(scales := getattr(stored, "cache_scales", {}))
        except ValueError as error:
            raise _invalid(str(error)) from None
        if not isinstance(stored, _Version2):
            return cls(modules, stored.tied_table, stored.options, None, version)
        files = tuple(map(_inside, stored.files))
        return cls(
            modules, stored.tied_table, stored.options, files, version, stored.origin, scales
        )

    def to_config(self) -> dict[str, Any]:
        return {
            "quant_method": METHOD,
            "format_version": FORMAT_VERSION,
            "tied_table": self.tied_table,
            "options": dict(self.options),
            **({"origin": self.origin.model_dump()} if self.origin else {}),
            **({"cache_scales": dict(self.cache_scales)} if self.cache_scales else {}),
            "files": list(self.files or ()),
            "modules": {
                names: module.entry().model_dump(exclude_defaults=True)
                for names, module in ranges.fold(self.modules).items()
            },
        }


def require_whole_cache_scales(names: Collection[str]) -> None:
    for attention in {name.rpartition(".")[0] for name in names}:
        for name in (f"{attention}.k_scale", f"{attention}.v_scale"):
            if name not in names:
                raise ValueError(f"it has scales for the KV cache, and lacks {name}")


def _version_of(config: object) -> int:
    if not isinstance(config, dict):
        raise _invalid("it is not a JSON object")
    if (method := config.get("quant_method")) != METHOD:
        raise ValueError(
            f"The checkpoint is quantized with {method!r}, and not with blockq. Convert it with "
            "`blockq quantize` first."
        )
    version = config.get("format_version")
    if type(version) is not int or version < 1:
        raise _invalid(f"format_version is {version!r}, and must be a whole number from 1")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format_version {version}, and this blockq reads up to "
            f"{FORMAT_VERSION}. Upgrade vllm-blockq."
        )
    return version


def _inside(file: str) -> str:
    """Refuse a listed file that lies outside the folder, since `--overwrite` deletes these."""
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in file:
        raise _invalid(f"files names {file!r}, which is not in its folder")
    return file


def _header(names: str, entry: Entry, version: int) -> MatrixHeader:
    place = f"modules > {names[:MOST_NAME_CHARACTERS]}"
    if version == 1 and (
        entry.bits not in _WIDTHS_OF_VERSION_1 or "kind" in entry.model_fields_set
    ):
        raise ValueError(f"{place}: format_version 1 has only 2, 4 and 8 bits, and no kind")
    try:
        return entry.header()
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _unfolded(folded: Mapping[str, Entry], version: int) -> dict[str, MatrixHeader]:
    if sum(map(ranges.count, folded)) > MOST_MODULES:
        raise ValueError(f"it lists more than {MOST_MODULES:,} modules")
    modules: dict[str, MatrixHeader] = {}
    for names, entry in folded.items():
        module = _header(names, entry, version)
        for name in ranges.unfold(names):
            if len(name) > MOST_NAME_CHARACTERS:
                raise ValueError(
                    f"the name {name[:40]}... has more than {MOST_NAME_CHARACTERS} characters"
                )
            if name in modules:
                raise ValueError(f"it lists {name} twice")
            modules[name] = module
    return modules


def _invalid(fault: str) -> ValueError:
    return ValueError(f"The quantization_config in config.json is invalid: {fault}.")
