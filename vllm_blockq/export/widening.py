"""The very same weights in wider codes or smaller blocks."""

from dataclasses import replace

from blockq_kernels.format import (
    Fields,
    Format,
    QuantizedMatrix,
    ceil_div,
    from_fields,
    middle_code,
    row_chunks,
)

_BITS_FOR_FP4 = 5  # twice its values are whole numbers, up to 12


def in_integers(format: Format) -> Format:
    """Give the narrowest format of integers that has the same values."""
    return replace(format, bits=_BITS_FOR_FP4, kind="int") if format.is_fp4 else format


def holds(new: Format, old: Format) -> bool:
    """Tell whether `widened` can do it. One more bit has room for any code less any zero point."""
    old = in_integers(old)
    has_room = new.bits > old.bits or (new.bits == old.bits and new.symmetric <= old.symmetric)
    return has_room and old.block_size % new.block_size == 0


def widened(matrix: QuantizedMatrix, format: Format) -> QuantizedMatrix:
    """Recode a matrix in an integer format that `holds` it. Its correction and column order stay.

    NVFP4's scales become float32, which holds them with the global scale.
    """
    if format == matrix.format:
        return matrix
    assert holds(format, matrix.format)
    blocks = ceil_div(matrix.columns, format.block_size)
    parts = matrix.block_size // format.block_size

    def recoded(rows: slice) -> Fields:
        old = matrix.fields(rows)
        codes, scales, zeros = old.codes, old.scales, old.zeros
        if matrix.format.is_fp4:
            middle = middle_code(_BITS_FOR_FP4)
            codes = (2 * old.steps(matrix.format) + middle).byte()
            scales = scales if old.global_scales is None else old.whole_scales()
            scales, zeros = scales / 2, zeros + middle
        if format.symmetric:
            codes = codes + (middle_code(format.bits) - zeros[..., None])
        scales, zeros = (each.repeat_interleave(parts, 1) for each in (scales, zeros))
        codes = codes.reshape(len(codes), -1, format.block_size)
        return Fields(codes[:, :blocks], scales[:, :blocks], zeros[:, :blocks])

    chunks = map(recoded, row_chunks(matrix.rows, matrix.columns, matrix.device))
    plain = from_fields(chunks, matrix.columns, format)
    return replace(plain, correction=matrix.correction, column_order=matrix.column_order)
