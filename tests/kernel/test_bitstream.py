import numpy as np
import pytest
import torch

from blockq_kernels.bitstream import join_bytes, split_bytes


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("count", [1, 7, 8, 18, 32, 101])
def test_the_bytes_are_those_of_numpys_packbits(bits, count):
    values = np.random.default_rng(count).integers(1 << bits, size=(count, 3, 2), dtype=np.uint8).T
    digits = np.unpackbits(values[..., None], axis=-1, count=bits, bitorder="little")
    want = np.packbits(digits.reshape(2, 3, -1), axis=-1, bitorder="little")
    joined = join_bytes(torch.from_numpy(values), bits)
    assert joined.tolist() == want.tolist()
    assert split_bytes(joined, bits)[..., :count].tolist() == values.tolist()
    assert joined.tolist() == want.tolist()
