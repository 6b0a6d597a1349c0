"""Samples that the model writes itself: plain text, and chats if it has a template."""

import math
import re
from collections.abc import Generator, Sequence
from dataclasses import astuple, dataclass
from itertools import chain, cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from vllm_blockq.evaluation.chats import STAND_IN, TIMELESS
from vllm_blockq.evaluation.windows import start_tokens

CHAT_EVERY = 4  # one sample in so many is a chat
_CAPITALIZED = re.compile("[Ġ▁][A-Z][a-z]{2,}")  # after a space, as BPE and SentencePiece spell it
_MOST_AT_ONCE, _CACHE_BYTES = 256, 4 << 30
_CACHES = ("past_key_values", "cache_params")  # as Mamba calls its own
# Not cuDNN's, which builds a plan for each new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_QUESTION_TOKENS = 64  # after which the assistant gets its turn anyway

# Yields a sample's next token, and is sent the one that the model would write after it.
Script = Generator[int, int, None]


@dataclass(frozen=True)
class ChatMarks:
    """What a template writes around the messages, as tokens."""

    opening: list[int]
    before_answer: list[int]
    before_question: list[int]


class Author:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        added = set(tokenizer.get_added_vocab().values()) | set(tokenizer.all_special_ids)
        self._vocabulary = min(vocabulary, len(tokenizer))
        # Merges are numbered by frequency, after the bytes, so these are the common words.
        common = range(self._vocabulary // 200, self._vocabulary // 6 + 1)
        self._first_words = [id for id in common if id not in added] or [0]
        spellings = tokenizer.convert_ids_to_tokens(range(self._vocabulary))
        self._openers = [
            id for id, word in enumerate(spellings) if _CAPITALIZED.fullmatch(word or "")
        ]
        self._stop = tokenizer("So.", add_special_tokens=False).input_ids[-1:]
        self._start = start_tokens(tokenizer)
        self.marks = _chat_marks(tokenizer) if tokenizer.chat_template else None
        turns = (self.marks.before_answer, self.marks.before_question) if self.marks else ()
        self._ends = set(tokenizer.all_special_ids) | (added & {id for t in turns for id in t[:1]})

    def given_tokens(self) -> list[int]:
        """List those that come from the tokenizer or the template, and not from the model."""
        return list(chain(self._start, self._stop, *(astuple(self.marks) if self.marks else ())))

    def write(self, model: Any, numbers: Sequence[int], tokens: int, seed: int) -> Tensor:
        """Sample at temperature 1, as [sample, token]. `numbers` tell each one's kind."""
        chance = torch.Generator().manual_seed(seed)
        sampler = torch.Generator(model.device).manual_seed(seed)
        scripts = [
            self._chat(self.marks)
            if self.marks and n % CHAT_EVERY == 0
            else self._text(chance, is_prose=n % 2 == 1)
            for n in numbers
        ]
        columns, past = [[next(script) for script in scripts]], dict[str, Any]()
        while len(columns) < tokens:
            ids = torch.tensor(columns[-1], device=model.device)[:, None]
            with _QueriesInGroups() if model.device.type == "cpu" else sdpa_kernel(_ATTENTION):
                output = model(input_ids=ids, use_cache=True, **past)
            past = {key: output[key] for key in _CACHES if key in output}
            written = _draw(output.logits[:, -1, : self._vocabulary], sampler)
            columns.append([each.send(id) for each, id in zip(scripts, written, strict=True)])
        return torch.tensor(columns).T.contiguous()

    def _text(self, chance: torch.Generator, is_prose: bool) -> Script:
        """Start from a random word, and from another whenever the text ends.

        The common words of a vocabulary may be those of code. So prose goes on from a full stop
        and a capitalized word.
        """

        def pick(words: list[int]) -> int:
            return words[int(torch.randint(len(words), (), generator=chance))]

        for id in self._start:
            yield id
        while True:
            opening = [*self._stop, pick(self._openers)] if is_prose and self._openers else []
            for id in (pick(self._first_words), *opening):
                written = yield id
            while written not in self._ends:
                written = yield written

    def _chat(self, marks: ChatMarks) -> Script:
        """Let the model write both sides, and the template all that lies between."""
        turns = cycle([(marks.before_answer, math.inf), (marks.before_question, _QUESTION_TOKENS)])
        between, most = marks.opening or self._first_words[:1], float(_QUESTION_TOKENS)
        while True:
            for id in between:
                written = yield id
            length = 0
            while written not in self._ends and length < most:
                written, length = (yield written), length + 1
            between, most = next(turns)


def _draw(logits: Tensor, sampler: torch.Generator) -> list[int]:
    """`torch.multinomial` would draw a number for every word of the vocabulary."""
    totals = logits.softmax(-1, torch.float32).cumsum_(-1)
    draws = torch.rand(len(logits), 1, generator=sampler, device=logits.device)
    return torch.searchsorted(totals, draws * totals[:, -1:])[:, 0].tolist()


def samples_at_once(model: Any, tokens: int, memory: float) -> int:
    """Count those whose KV cache fits in `memory`, as if every layer had full attention."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width *= getattr(config, "num_key_value_heads", None) or heads
    sample_bytes = 2 * config.num_hidden_layers * tokens * width * model.dtype.itemsize
    weights = sum(parameter.nbytes for parameter in model.parameters())
    free = min(0.85 * memory - weights, max(_CACHE_BYTES, weights / 4))
    return max(min(int(free / sample_bytes), _MOST_AT_ONCE), 1)


class _QueriesInGroups(TorchFunctionMode):
    """Passes the heads that share a key as one head's queries. A CPU decodes thrice as fast so."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not F.scaled_dot_product_attention or not kwargs.get("enable_gqa"):
            return function(*args, **kwargs)
        query, key, value = args
        if query.shape[2] > 1 or kwargs.get("attn_mask") is not None or kwargs.get("is_causal"):
            return function(*args, **kwargs)
        groups = query.unflatten(1, (key.shape[1], -1))[..., 0, :]
        return function(groups, key, value, **kwargs).flatten(1, 2)[:, :, None]


def _chat_marks(tokenizer: Any) -> ChatMarks:
    messages = [{"role": role, "content": STAND_IN} for role in ("user", "assistant", "user")]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **TIMELESS)
        opening, *between, _ = text.split(STAND_IN)
        parts = tokenizer([opening, *between], add_special_tokens=False).input_ids
        marks = ChatMarks(*parts)
    except Exception as error:  # a template can raise any type
        raise ValueError(
            f"The chat template of {tokenizer.name_or_path} cannot write a plain chat "
            f"({type(error).__name__}: {error}). Give --calibration-data."
        ) from None
    if not (marks.before_answer and marks.before_question):
        raise ValueError(
            f"The chat template of {tokenizer.name_or_path} puts nothing between two turns. Give "
            "--calibration-data."
        )
    return marks
