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


def holds(new: Format, old: Format) -> bool:
    """Tell whether `widened` can do it. One more bit has room for any code less any zero point."""
    has_room = new.bits > old.bits or (new.bits == old.bits and new.symmetric <= old.symmetric)
    return has_room and old.block_size % new.block_size == 0


def widened(matrix: QuantizedMatrix, format: Format) -> QuantizedMatrix:
    """Recode a matrix in a format that `holds` it. Its correction and column order stay."""
    if format == matrix.format:
        return matrix
    assert holds(format, matrix.format)
    blocks = ceil_div(matrix.columns, format.block_size)
    parts = matrix.block_size // format.block_size

    def recoded(rows: slice) -> Fields:
        old = matrix.fields(rows)
        codes = old.codes
        if format.symmetric:
            codes = codes + (middle_code(format.bits) - old.zeros[..., None])
        scales, zeros = (each.repeat_interleave(parts, 1) for each in (old.scales, old.zeros))
        codes = codes.reshape(len(codes), -1, format.block_size)
        return Fields(codes[:, :blocks], scales[:, :blocks], zeros[:, :blocks])

    chunks = map(recoded, row_chunks(matrix.rows, matrix.columns, matrix.device))
    plain = from_fields(chunks, matrix.columns, format)
    return replace(plain, correction=matrix.correction, column_order=matrix.column_order)
