"""The `quantization_config` that tells vLLM each module's format."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    QuantizationStatus,
)

from blockq_kernels.format import Format
from vllm_blockq.modules import HEAD

_PACKED = CompressionFormat.pack_quantized.value


def quantization_config(formats: Mapping[str, Format], floats: Collection[str]) -> dict[str, Any]:
    """The commonest format goes to every linear layer that is not named, as llm-compressor has it.

    So a family whose layers have other names in vLLM than in its checkpoint still finds it.
    """
    users = defaultdict(list)
    for name, format in formats.items():
        users[format].append(name)
    groups = {
        f"group_{number}": _scheme(format, sorted(users[format]) if number else ["Linear"])
        for number, format in enumerate(sorted(users, key=lambda format: -len(users[format])))
    }
    return QuantizationConfig(
        config_groups=groups,
        format=_PACKED,
        quantization_status=QuantizationStatus.COMPRESSED,
        ignore=sorted({HEAD, *floats}),  # a tied head is not stored
    ).model_dump(mode="json")


def _scheme(format: Format, targets: list[str]) -> QuantizationScheme:
    weights = QuantizationArgs(
        num_bits=format.bits,
        type="int",
        symmetric=format.symmetric,
        strategy="group",
        group_size=format.block_size,
    )
    return QuantizationScheme(targets=targets, weights=weights, format=_PACKED)
