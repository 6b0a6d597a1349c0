"""Samples from the user's text or chats."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_blockq.evaluation.chats import Template
from vllm_blockq.evaluation.texts import Chat, Text, read_file
from vllm_blockq.evaluation.windows import CHAT_TOKENS, start_tokens

LEAST_SAMPLES = 16
_OPENING_TOKENS, _MOST_OPENINGS = 4, 512
_LEAST_GAP = 61  # between two openings' starts, in tokens
_OPENINGS_AT_ONCE = 64  # as a recurrent layer pads each to a whole chunk
LEAST_VARIETY = 12  # different tokens
_MOST_CHARACTERS = 1 << 25  # that are read of a file
_PIECE_CHARACTERS = 1 << 16  # of a long document, so that samples come from all over it


def read_data(path: Path) -> Text:
    return read_file(path, _MOST_CHARACTERS)


def cut_samples(text: Text, tokenizer: Any, count: int, tokens: int, seed: int) -> Tensor:
    """Join records in a random order, and cut up to `count` samples. Gives [sample, token]."""
    chance, start = torch.Generator().manual_seed(seed), start_tokens(tokenizer)
    pieces, length, ids = list(_pieces(text)), tokens - len(start), list[int]()
    template = Template(tokenizer, CHAT_TOKENS)
    for number in torch.randperm(len(pieces), generator=chance).tolist():
        if isinstance(piece := pieces[number], Chat):
            own = template.whole(piece)
        else:
            own = tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
            own += [tokenizer.eos_token_id] * (
                not text.is_plain and tokenizer.eos_token is not None
            )
        ids += own
        if len(ids) >= count * length:
            break
    if (count := min(count, len(ids) // length)) < LEAST_SAMPLES:
        raise ValueError(
            f"{text.path} has {len(ids):,} tokens, and calibration needs at least "
            f"{LEAST_SAMPLES * length:,}. Give more, or leave out --calibration-data for text that "
            "the model writes itself."
        )
    runs = torch.tensor(ids[: count * length]).view(count, length)
    runs = runs[torch.randperm(count, generator=chance)]
    return torch.cat([torch.tensor(start, dtype=torch.long).expand(count, -1), runs], dim=1)


def require_variety(samples: Tensor, name: str) -> None:
    """Refuse samples on which any result would pass the check."""
    if (count := len(samples.unique())) < LEAST_VARIETY:
        raise ValueError(
            f"{name} has only {count} different tokens, too few to calibrate on. Give "
            "--calibration-data with real text."
        )


def _pieces(text: Text) -> Iterator[Chat | str]:
    for record in text.records:
        if isinstance(record, Chat):
            yield record
        else:
            starts = range(0, len(record), _PIECE_CHARACTERS)
            yield from (record[start : start + _PIECE_CHARACTERS] for start in starts)


def openings_in(batches: Sequence[Tensor]) -> list[Tensor]:
    """Cut very short samples from some batches, so that the fit meets many first tokens.

    A model builds its attention sink at the first place, from that token alone, and a whole text
    is lost if that fails. After a BOS token there is nothing to learn.
    """
    samples = torch.cat([*batches])
    if len(samples[:, 0].unique()) == 1:
        return []
    tokens = samples.flatten()
    pieces = tokens.unfold(0, _OPENING_TOKENS, max(len(tokens) // _MOST_OPENINGS, _LEAST_GAP))
    return [*pieces[:_MOST_OPENINGS].contiguous().split(_OPENINGS_AT_ONCE)]
