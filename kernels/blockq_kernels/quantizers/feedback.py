"""Rounding with error feedback: GPTQ, with the blocks left in place.

The aim is the least `error @ H @ error.T` for each row, where H is the second moment of the
matrix's input. With H = R @ R.T and R upper triangular, that is a sum of one square for each
column, which holds only the errors up to it. So each column in turn is rounded to cancel those.
"""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels.format import Fields, Format, QuantizedMatrix, from_fields, row_chunks
from blockq_kernels.quantizers.search import block_shares, quantize_rows

_DAMPING = 0.01  # of the mean diagonal, so that a direction which no sample took still counts
_TABLE_DAMPING = 0.1  # as a lookup weighs all columns alike
_PANEL = 64  # columns, whose errors reach all later ones in one product


class Feedback:
    """A factored H, which serves every matrix of that input.

    Several H may come as [expert, K, K]. Each then serves an equal run of a matrix's rows, and all
    take their steps together.
    """

    def __init__(self, hessian: Tensor, damping: float = _DAMPING) -> None:
        hessian = hessian if hessian.dim() == 3 else hessian[None]
        diagonal = _diagonal(hessian)
        if not diagonal.isfinite().all():
            raise ValueError("a matrix's input is NaN or infinite")
        unit = diagonal.mean(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        self._unit = unit[..., None]
        self._experts = torch.arange(len(hessian), device=hessian.device)[:, None]
        # The largest inputs go first, while there are most columns left to make up for them.
        self._order = diagonal.argsort(descending=True, stable=True)
        self._places = self._order.argsort()
        backward = self._order.flip(1)
        damped = hessian[self._experts[..., None], backward[..., None], backward[:, None]].double()
        _diagonal(damped.div_(self._unit)).add_(damping)
        self._factor = torch.linalg.cholesky(damped).float().flip(1, 2)
        # A column's error costs R's square if feedback cancels it, and H's diagonal if it clips.
        roots = _diagonal(self._factor).gather(1, self._places)
        self._importance = roots * (diagonal / unit + damping).sqrt()

    @classmethod
    def of_table(cls, hessian: Tensor) -> Self:
        return cls(hessian, _TABLE_DAMPING)

    def solve(self, moments: Tensor) -> Tensor:
        """`moments @ inverse(H)`: the least-squares weights for outputs of these cross moments."""
        ordered = self._columns(moments)[self._experts, self._order] / self._unit
        half = torch.linalg.solve_triangular(self._factor, ordered, upper=True)
        return self._rows(torch.linalg.solve_triangular(self._factor.mT, half, upper=False))

    def quantize(self, weight: Tensor, format: Format, dtype: torch.dtype) -> QuantizedMatrix:
        return from_fields(
            iter([self.quantize_rows(weight, format, dtype)]), weight.shape[1], format
        )

    def quantize_rows(self, weight: Tensor, format: Format, dtype: torch.dtype) -> Fields:
        """Search each block's grid, and then choose the codes on those grids."""
        shares = block_shares(self._importance, format.block_size)
        owners = self._experts.expand(-1, len(weight) // len(shares)).flatten()
        grids = [
            quantize_rows(
                weight[rows], format, dtype, shares[owners[rows]] if len(shares) > 1 else shares
            )
            for rows in row_chunks(len(weight), weight.shape[1], weight.device)
        ]
        scales, zeros = torch.cat([g.scales for g in grids]), torch.cat([g.zeros for g in grids])
        steps = self._steps(weight, scales, zeros, format)
        steps = F.pad(steps, (0, -weight.shape[1] % format.block_size))
        codes = steps.unflatten(1, (-1, format.block_size)).add_(zeros[..., None])
        return Fields(codes.byte().contiguous(), scales, zeros)

    def _steps(self, weight: Tensor, scales: Tensor, zeros: Tensor, format: Format) -> Tensor:
        """`code - zero` of each weight. All is transposed here, so that a column is contiguous."""
        scale, zero = self._columns(scales).float(), self._columns(zeros).float()
        most = (
            (torch.finfo(scales.dtype).max / scale.abs()).floor_().mul_(scale != 0).nan_to_num_(0)
        )
        low, high = (-zero).maximum(-most), ((1 << format.bits) - 1 - zero).minimum(most)
        grids = torch.stack([scale, scale.where(scale != 0, 1), low, high])
        blocks = self._order // format.block_size

        # Each error is a weight until its turn, and each step the value to round.
        errors = self._columns(weight)[self._experts, self._order].float().contiguous()
        steps = errors.clone()
        for start in range(0, weight.shape[1], _PANEL):
            panel, later = slice(start, start + _PANEL), slice(start + _PANEL, None)
            spread = (self._factor[:, panel] / _diagonal(self._factor)[:, None]).mT
            own_grids = grids[:, self._experts, blocks[:, panel]]
            _round_panel(steps[:, panel], errors[:, panel], spread[:, panel], own_grids)
            steps[:, later].baddbmm_(spread[:, later], errors[:, panel])
        return self._rows(steps)

    def _columns(self, matrix: Tensor) -> Tensor:
        """View a matrix as [expert, column, row]."""
        return matrix.unflatten(0, (len(self._order), -1)).mT

    def _rows(self, ordered: Tensor) -> Tensor:
        """The matrix of these columns, which are in the order of their turns."""
        return ordered[self._experts, self._places].mT.flatten(0, 1)


def _round_panel(steps: Tensor, errors: Tensor, spread: Tensor, grids: Tensor) -> None:
    """Round some columns in place. A GPU waits for Python here, so the views are made in bulk."""
    columns = zip(*(each.split(1, 1) for each in (steps, errors, *grids)), strict=True)
    shares = spread.split(1, 2)
    for done, (step, error, scale, divisor, low, high) in enumerate(columns, 1):
        step.div_(divisor).round_().clamp_(low, high)
        error.addcmul_(step, scale, value=-1)
        left = len(shares) - done
        steps.narrow(1, done, left).addcmul_(shares[done - 1].narrow(1, done, left), error)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)
