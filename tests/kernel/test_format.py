from dataclasses import replace

import pytest
import torch

from blockq_kernels import Correction, QuantizedMatrix, dequantize
from support.matrices import random_matrix


def as_bytes(rows):
    return torch.tensor(rows, dtype=torch.uint8)


def factors(*shapes):
    return Correction(*(torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes))


def test_codes_fill_bytes_from_the_low_bits_and_default_to_the_middle_zero_point():
    codes = as_bytes([[[0x21, 0xFA, 0, 0, 0, 0, 0, 0]]])
    matrix = QuantizedMatrix(codes, torch.tensor([[0.5]]), columns=4, block_size=16)
    assert dequantize(matrix).tolist() == [[-3.5, -3, 1, 3.5]]


def test_each_row_of_zero_points_starts_on_a_new_byte():
    codes = torch.zeros(2, 1, 8, dtype=torch.uint8)
    zero_points = as_bytes([[0xF6], [0xF9]])
    matrix = QuantizedMatrix(codes, torch.ones(2, 1), zero_points, columns=1, block_size=16)
    assert dequantize(matrix).tolist() == [[-6], [-9]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 7}, "bits must be one of"),
        ({"bits": 4.0}, "bits must be one of"),
        ({"block_size": 48}, r"block_size must be one of \[16, 32, 64, 128, 256\], got 48"),
        ({"columns": 0}, "at least one row and one column"),
        ({"columns": 200}, r"codes must have shape \[5, 7, 16\], got \[5, 3, 16\]"),
        ({"codes": torch.zeros(5, 48, dtype=torch.uint8)}, r"codes must be \[rows, blocks, bytes"),
        ({"codes": torch.zeros(5, 3, 16, dtype=torch.int8)}, "codes must be torch.uint8"),
        ({"scales": torch.zeros(15)}, r"scales must have shape \[5, 3\]"),
        ({"scales": torch.zeros(5, 3, dtype=torch.float64)}, "got torch.float64"),
        ({"scales": torch.zeros(5, 3, device="meta")}, "scales must be on cpu"),
        ({"zero_points": torch.zeros(5, 3, dtype=torch.uint8)}, r"zero_points must have shape"),
        ({"zero_points": torch.zeros(5, 2)}, "zero_points must be torch.uint8"),
        ({"correction": factors((5, 0), (0, 90), (90,))}, "right must be a matrix of 1 to 32 rows"),
        ({"correction": factors((5, 3), (2, 90), (90,))}, r"left must have shape \[5, 2\]"),
        ({"correction": factors((5, 2), (2, 90), (96,))}, r"mean must have shape \[90\]"),
        ({"column_order": torch.arange(90)}, "column_order must be torch.int32"),
        ({"column_order": torch.arange(90).int() // 2}, "each of the 90 columns once"),
        (
            {"column_order": torch.arange(90).int(), "correction": factors((5, 2), (2, 90), (90,))},
            "cannot have both",
        ),
    ],
)
def test_a_malformed_matrix_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(random_matrix(5, 90), **change)
