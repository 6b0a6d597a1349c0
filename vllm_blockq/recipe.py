"""The options, validated. `plan` turns them into each module's format."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from blockq_kernels.format import BLOCK_SIZES, MAX_RANK, WIDTHS
from blockq_kernels.layout import ACTIVATION_WIDTHS

FLOAT_BITS = 16
NARROWEST_TABLE = 4


def _one_of(*choices: int) -> BeforeValidator:
    def check(value: object) -> object:
        if type(value) is not int or value not in choices:
            raise ValueError(f"the choices are {', '.join(map(str, choices))}")
        return value

    return BeforeValidator(check)


Bits = Annotated[int, _one_of(*WIDTHS)]
TableBits = Annotated[int, _one_of(*WIDTHS, FLOAT_BITS)]
BlockSize = Annotated[int, _one_of(*BLOCK_SIZES)]
ActivationBits = Annotated[int, _one_of(*ACTIVATION_WIDTHS)]


class Options(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_names(cls, options: Any) -> Any:
        known = ", ".join(cls.model_fields)
        if not isinstance(options, dict):
            raise ValueError(f"expected a JSON object with any of {known}")
        for name in options:
            if name not in cls.model_fields:
                raise ValueError(f"unknown option {name!r}; the options are {known}")
        return options

    @classmethod
    def parse(cls, options: object) -> Self:
        """Like `model_validate`, with every fault told in one plain line."""
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            faults = (
                f"{'.'.join(map(str, ('blockq', *fault['loc'])))} = {fault['input']!r}: "
                + fault["msg"].removeprefix("Value error, ")
                for fault in error.errors()
            )
            raise ValueError(f"Invalid option {'; '.join(faults)}.") from None


class Override(Options):
    """What differs from the recipe, for the modules that one pattern matches."""

    bits: Bits | None = None
    block_size: BlockSize | None = None
    symmetric: bool | None = None


class Recipe(Options):
    bits: Bits = 4
    block_size: BlockSize = 32
    symmetric: bool = False
    embedding_bits: TableBits | None = None
    embedding_rank: Annotated[int, Field(ge=0, le=MAX_RANK)] = 8
    skip: list[str] = []
    overrides: dict[str, Override] = {}

    @field_validator("skip")
    @classmethod
    def _sort(cls, patterns: list[str]) -> list[str]:
        return sorted(set(patterns))

    @property
    def has_patterns(self) -> bool:
        return bool(self.skip or self.overrides)

    @property
    def table_bits(self) -> int:
        return self.embedding_bits or max(self.bits, NARROWEST_TABLE)


class WithRecipe(Recipe):
    """A recipe's options among others."""

    @property
    def recipe(self) -> Recipe:
        given = self.model_fields_set & Recipe.model_fields.keys()
        return Recipe(**{name: getattr(self, name) for name in given})


class ServingOptions(WithRecipe):
    """A recipe, and what a server chooses beside it, which no checkpoint stores."""

    activation_bits: ActivationBits = FLOAT_BITS
    fusion: bool = True
