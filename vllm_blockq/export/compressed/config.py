"""The `quantization_config` that tells vLLM each module's format."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from compressed_tensors import CompressionFormat
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    QuantizationStatus,
    preset_name_to_scheme,
)

from blockq_kernels.format import Format
from vllm_blockq.checkpoint.places import Places
from vllm_blockq.convert.architecture import tables_of
from vllm_blockq.export.compressed.names import names_of
from vllm_blockq.export.compressed.plan import float_matrices
from vllm_blockq.export.contents import Contents

_PACKED = CompressionFormat.pack_quantized.value


def quantization_config(formats: Mapping[str, Format], contents: Contents) -> dict[str, Any]:
    """The commonest format goes to every linear layer that is not named, as llm-compressor has it.

    So a family whose layers have other names in vLLM than in its checkpoint still finds it.
    """
    users: dict[Format | None, set[str]] = defaultdict(set)
    for module in (*float_matrices(contents), *contents.checkpoint.modules):
        users[formats.get(module)] |= names_of(module, contents)
    commonest = [format for format, _ in Counter(formats.values()).most_common()]
    heads = (Places(contents.model).name_of(head) for _, head in tables_of(contents.model) if head)
    groups = {
        f"group_{number}": _scheme(format, sorted(users[format]) if number else ["Linear"])
        for number, format in enumerate(commonest)
    }
    layout, *others = {scheme.format for scheme in groups.values()}
    return QuantizationConfig(
        config_groups=groups,
        format=CompressionFormat.mixed_precision.value if others else layout,
        quantization_status=QuantizationStatus.COMPRESSED,
        ignore=sorted({*heads, *users[None]}),  # a tied head is not stored
    ).model_dump(mode="json")


def _scheme(format: Format, targets: list[str]) -> QuantizationScheme:
    if format.is_fp4:
        weights = preset_name_to_scheme("NVFP4A16", targets).weights
        layout = CompressionFormat.nvfp4_pack_quantized.value
        return QuantizationScheme(targets=targets, weights=weights, format=layout)
    weights = QuantizationArgs(
        num_bits=format.bits,
        type="int",
        symmetric=format.symmetric,
        strategy="group",
        group_size=format.block_size,
    )
    return QuantizationScheme(targets=targets, weights=weights, format=_PACKED)
