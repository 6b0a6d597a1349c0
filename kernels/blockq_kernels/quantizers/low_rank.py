"""Quantizing an LM head with a low-rank correction.

The head's input has a few very large directions, and rounding error along them shifts every logit.
Training leaves the rows nearly equal along those, so the matrix alone tells roughly which they are:

    matrix = mean row + its widest direction + codes + the codes' error along its narrowest ones

Rows that lie far from the rest have no say in the fit, and a row that it would harm does without.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from blockq_kernels.format import (
    Correction,
    Fields,
    Format,
    QuantizedMatrix,
    from_fields,
    middle_code,
    row_chunks,
)
from blockq_kernels.quantizers.feedback import Feedback
from blockq_kernels.quantizers.search import check_finite, quantize_rows

_SAMPLE_ROWS = 1024
_FARTHEST = 3.0  # times the median distance from the centre; SmolLM2's rows reach 2.5
_MOST_HARM = 1.5  # times the error that a row would have with no correction
_FEEDBACK_RUNS = 8  # that are rounded as one
_TINY = torch.finfo(torch.float32).tiny


def quantize_corrected(
    weight: Tensor,
    format: Format,
    device: torch.device,
    dtype: torch.dtype,
    hessian: Tensor | None = None,
) -> QuantizedMatrix:
    """Fit a correction of the format's rank, and quantize the rest, a run of rows at a time.

    With the second moment of the head's input, its largest directions replace the narrow ones.
    """
    rows, columns = weight.shape
    chunks = row_chunks(rows, columns, device)

    def runs() -> Iterator[Tensor]:
        return (weight[chunk].to(device).to(dtype).float().contiguous() for chunk in chunks)

    ordinary = _ordinary_rows(weight, device, dtype)
    mean, peak, count = _mean_and_peak(map(ordinary, runs()), rows)
    centred = ((ordinary(run) - mean) / peak for run in runs())
    rising, widest_spread = _directions(centred, count)
    wide, narrow = rising[-1:], rising[:-1]
    if hessian is not None:
        narrow = torch.linalg.eigh(hessian.double()).eigenvectors.T.flip(0).float()

    def is_harmed(run: Tensor, residual: Tensor) -> Tensor:
        """Which rows the correction harms, as a column. Near the type's limit it could overflow."""
        size = run.abs().amax(1, keepdim=True).clamp_(min=_TINY)
        before, after = (_rounding_error(each / size, format) for each in (run, residual))
        return ~(after <= _MOST_HARM * before) | (size > torch.finfo(dtype).max / 2)

    # No row can decline the mean. So if any is harmed, the mean becomes one more wide direction.
    is_optional = any(
        is_harmed(run, _along(run - mean.to(dtype), wide.to(dtype))[1]).any() for run in runs()
    )
    if is_optional:
        both = torch.cat([mean[None] / peak, wide * widest_spread])
        wide, mean = torch.linalg.svd(both, full_matrices=False).Vh, torch.zeros_like(mean)
    directions = torch.cat([wide, narrow])[: format.rank]
    right = F.pad(directions, (0, 0, 0, format.rank - len(directions))).to(dtype)
    mean, left = mean.to(dtype), right.new_empty(rows, format.rank)
    wide, narrow = right[: len(wide)], right[len(wide) :].float()
    round_rows = quantize_rows if hessian is None else _feedback(hessian, narrow).quantize_rows

    # Each step starts from the rounded results of those before, and so absorbs their rounding.
    def correct(chunk: slice, run: Tensor) -> Fields:
        lengths, residual = _along(run - mean, wide)
        declines = is_harmed(run, residual) if is_optional else run.new_zeros(1, dtype=torch.bool)
        residual = run.where(declines, residual)
        fields = round_rows(residual, format, dtype)
        steps = fields.codes.float() - fields.zeros[..., None]
        error = residual - (steps * fields.scales[..., None]).flatten(1)[:, :columns]
        factors = torch.cat([lengths, _finite(error @ narrow.T, dtype)], dim=1)
        left[chunk] = factors.masked_fill_(declines, 0)
        return fields

    if hessian is not None:  # feedback takes a step for each column of each run
        chunks = row_chunks(rows, columns, device, _FEEDBACK_RUNS * chunks[0].stop)
    matrix = from_fields(map(correct, chunks, runs()), columns, format)
    return replace(matrix, correction=Correction(left, right, mean))


def _feedback(hessian: Tensor, corrected: Tensor) -> Feedback:
    """For the error that the correction leaves."""
    left_over = torch.eye(len(hessian), device=hessian.device) - corrected.T @ corrected
    quiet = (left_over.double() @ hessian.double() @ left_over.double()).float()
    quiet.diagonal().add_(hessian.diagonal().mean(), alpha=1e-5)  # if only rounding noise is left
    return Feedback.of_table(quiet)


def _ordinary_rows(
    weight: Tensor, device: torch.device, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    """A filter that drops the rows of a run that lie far from most. Those would bend the fit."""
    picks = torch.randperm(len(weight), generator=torch.Generator().manual_seed(0), device="cpu")
    sample = weight[picks[:_SAMPLE_ROWS].to(weight.device)].to(device).to(dtype).float()
    check_finite(sample)
    sample = sample.unique(dim=0)  # or padding could outnumber the real rows
    centre = sample.sort(0).values[len(sample) // 2]
    unit = (sample - centre).abs().amax(1).median().clamp(min=_TINY)

    def distances(run: Tensor) -> Tensor:
        return ((run - centre) / unit).norm(dim=1)

    farthest = _FARTHEST * distances(sample).median()

    def ordinary(run: Tensor) -> Tensor:
        check_finite(torch.stack(run.aminmax()))
        return run[distances(run) <= farthest]

    return ordinary


def _mean_and_peak(runs: Iterator[Tensor], most_rows: int) -> tuple[Tensor, Tensor, int]:
    """The mean row, the largest magnitude and the count of rows."""
    parts = (((run / most_rows).sum(0), run.abs().amax(), len(run)) for run in runs if len(run))
    means, peaks, counts = zip(*parts, strict=True)
    peak = torch.stack(peaks).amax().clamp(min=_TINY)
    return torch.stack(means).sum(0) * (most_rows / sum(counts)), peak, sum(counts)


def _directions(centred_runs: Iterator[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Unit rows, from where the matrix varies least to where most, and its deviation there."""
    first = next(centred_runs)
    scatter = first.T @ first
    for run in centred_runs:
        scatter.addmm_(run.T, run)
    # Neither step turns an eigenvector, and without them the solver can give NaN for equal rows.
    unit = scatter.diagonal().mean().clamp(min=_TINY)
    scatter /= unit
    scatter.diagonal().add_(1)
    values, vectors = torch.linalg.eigh(scatter)
    return vectors.T, ((values[-1] - 1).clamp(min=0) * unit / count).sqrt()


def _along(run: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's lengths along some orthogonal directions, in their type, and what is left."""
    lengths = _finite(run @ directions.float().T, directions.dtype)
    return lengths, run - lengths.float() @ directions.float()


def _rounding_error(run: Tensor, format: Format) -> Tensor:
    """Each row's error under round-to-nearest, which stands in for the slower search."""
    bits, block_size = format.bits, format.block_size
    blocks = F.pad(run, (0, -run.shape[1] % block_size)).unflatten(1, (-1, block_size))
    step = blocks.abs().amax(-1, keepdim=True).clamp_(min=_TINY) / middle_code(bits)
    return (blocks / step).round_().mul_(step).sub_(blocks).flatten(1).norm(dim=1, keepdim=True)


def _finite(values: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    return values.clamp_(limits.min, limits.max).to(dtype)
