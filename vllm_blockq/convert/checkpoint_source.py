"""A float or foreign checkpoint, matched with its model to give each matrix its role."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from blockq_kernels import QuantizedMatrix, dequantize
from vllm_blockq.checkpoint.checksums import checksum
from vllm_blockq.checkpoint.folder import INDEX
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.formats.settings import float_config
from vllm_blockq.checkpoint.manifest import METHOD, MatrixHeader
from vllm_blockq.checkpoint.places import Place, Places, is_constant
from vllm_blockq.checkpoint.report import scales_dtype
from vllm_blockq.checkpoint.shards import Header
from vllm_blockq.convert.architecture import build_model, tables_of, task_head_of
from vllm_blockq.convert.importance import importance_of
from vllm_blockq.convert.output.companions import Companions
from vllm_blockq.convert.source import Source, Weight
from vllm_blockq.modules import (
    EXPERT,
    GPT_OSS,
    STACKS,
    TABLES,
    Role,
    config_ties,
    is_down_projection,
    is_token_table,
)

logger = logging.getLogger(__name__)


class CheckpointSource(Source):
    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        self.checkpoint, self._name = checkpoint, checkpoint.folder.name
        if checkpoint.method == METHOD:
            raise ValueError(
                f"{self._name} is already quantized with blockq. Quantize the float original."
            )
        named = checkpoint.config.get("transformers_weights", INDEX)
        if named not in (INDEX, *(file.name for file in checkpoint.folder.weight_files)):
            raise ValueError(f"config.json names {named} as the weights. Give it the usual name.")
        self.folders, self.config = [checkpoint.folder], checkpoint.config
        self.is_quantized, self.is_original = bool(checkpoint.modules), checkpoint.is_original
        self._headers = checkpoint.float_headers()
        self._build = lambda c: build_model(checkpoint.folder, c, self._headers, trust_remote_code)
        self.model = self._build(self.config)
        self._locator = Places(self.model)
        # These go by the source's name for a tensor.
        self._kept: dict[str, str] = {}  # with its name in the output
        self.places: dict[str, Place] = {}
        for tensor in self._headers:
            self._place(tensor)
        self._require_complete()

        tables = tables_of(self.model)
        self._embeddings = [embedding for embedding, _ in tables]
        self._heads = [head for _, head in tables if head is not None]
        tied = [(table, head) for table, head in tables if head and head.weight is table.weight]
        self.config_ties = bool(tied) or config_ties(self.model.config.to_dict())
        self.has_head = bool(self._heads)
        self.tied_table = self._keep_tables_once(tied)

        self._matrices = {t: weight for t in self.places if (weight := self._weight(t))}
        self._require_whole_experts()
        self.weights = self._open_to_recipe()
        self.cache_scales = checkpoint.manifest.cache_scales
        self.modules = {name.rpartition(".")[0] for name in self._kept.values()}
        self.placeholders = {
            place.parameter
            for tensor, place in self.places.items()
            if len(place.shape) == 3
            and (tensor not in checkpoint.floats or self._is_taken_apart(tensor))
        }
        self._bytes_read, self._bytes = 0, sum(self._headers[t].nbytes for t in self._kept)

    @property
    def progress(self) -> tuple[int, int]:
        return self._bytes_read, self._bytes

    def tensors(self, last: Collection[str]) -> Iterator[tuple[str, Tensor | QuantizedMatrix]]:
        # Floats go first, so that a broken norm is named, and not the matrix that it weighs.
        for tensor, name in sorted(self._kept.items(), key=lambda pair: pair[1] in last):
            yield name, self._read(tensor)
            self._bytes_read += self._headers[tensor].nbytes

    def headers(self) -> Iterator[tuple[str, Header | tuple[MatrixHeader, torch.dtype]]]:
        """Describe what `tensors` would give, a matrix with the type of its scales."""
        for tensor, name in self._kept.items():
            module = tensor.removesuffix(".weight")
            if tensor in self.checkpoint.floats:
                yield name, self._headers[tensor]
            elif self._is_expanded(tensor):
                yield name, self._headers[tensor]._replace(dtype=torch.float32)
            else:
                dtype = scales_dtype(self.checkpoint.headers(module))
                yield name, (self.checkpoint.modules[module], dtype)

    def companions(self) -> Companions:
        return Companions.of(self.checkpoint)

    def report(self) -> None:
        self.checkpoint.warn_of_changes(logger)

    def importance(self, module: str, weight: Tensor) -> Tensor | None:
        return importance_of(module, weight, self)

    def _open_to_recipe(self) -> dict[str, Weight]:
        layers = defaultdict(list)
        for tensor, weight in self._matrices.items():
            layers[weight.group].append(tensor)
        chosen = {group for group, own in layers.items() if self.checkpoint.follows_recipe(own)}
        task_head = task_head_of(self.model)
        return {
            self._kept[tensor]: weight
            for tensor, weight in self._matrices.items()
            if tensor in self.checkpoint.floats
            and (
                weight.role in TABLES
                or (weight.group in chosen and self.places[tensor].layer not in task_head)
            )
        }

    def _read(self, tensor: str) -> Tensor | QuantizedMatrix:
        if tensor in self.checkpoint.floats:
            return self.checkpoint.tensor(tensor)
        matrix = self.checkpoint.matrix(tensor.removesuffix(".weight"))
        return dequantize(matrix.to(dtype=torch.float32)) if self._is_expanded(tensor) else matrix

    def _is_expanded(self, tensor: str) -> bool:
        """Tell codes that no host could pack: a router's matrix is a bare parameter."""
        return tensor in self.places and tensor not in self._matrices

    def _place(self, tensor: str) -> None:
        is_float = tensor in self.checkpoint.floats
        place = self._locator.place_of(tensor) if is_float else None
        if place is None and (not is_float or self._is_taken_apart(tensor)):
            place = self._place_of_codes(tensor)
        if place:
            self._check_shape(tensor, place)
            self.places[tensor] = place
        elif is_constant(tensor) or self.checkpoint.is_filler(tensor):
            return
        elif not self._locator.is_spare(tensor):
            raise ValueError(
                f"{self._name} has an unknown tensor {tensor}: the model in its config.json "
                "has no place for it."
            )
        self._kept[tensor] = tensor

    def _is_taken_apart(self, tensor: str) -> bool:
        """Tell an expert in FP8 that a tool has saved alone, though its family stores stacks."""
        is_fp8 = tensor in self.checkpoint.folder.decoders
        return is_fp8 and bool(_expert(tensor)) and self._locator.place_of(tensor) is None

    def _place_of_codes(self, tensor: str) -> Place | None:
        """Place a quantized matrix, which is [N, K] however its layer holds it."""
        place = self._locator.place_of_module(tensor.removesuffix(".weight"))
        if place and isinstance(place.layer, Conv1D):
            return place._replace(shape=place.shape[::-1])
        return place

    def _check_shape(self, tensor: str, place: Place) -> None:
        found, expected = self._headers[tensor].shape, place.shape
        if expert := _stacked_on_loading(tensor, place):
            count, rows, columns = place.shape
            if _lies_transposed(place.layer):
                rows, columns = columns, rows
            expected = rows // len(_projections(place)), columns
            if int(expert["number"]) >= count:
                raise ValueError(
                    f"{self._name} has an unknown tensor {tensor}: its config.json gives "
                    f"{count} experts."
                )
        elif place.is_converted and not (_is_stack(place) and sorted(found) != sorted(expected)):
            return
        if found != expected:
            raise ValueError(
                f"{tensor} has the shape {list(found)}, and config.json implies {list(expected)}."
            )

    def _require_complete(self) -> None:
        missing = self._locator.unfilled(self.places.values())
        stacks: dict[Place, set[tuple[str, str]]] = defaultdict(set)
        for tensor, place in self.places.items():
            if expert := _stacked_on_loading(tensor, place):
                stacks[place].add((expert["layer"], expert["projection"]))
        for place, projections in stacks.items():
            if len(projections) < len(_projections(place)):
                missing.append(f"for one half of {place.parameter}")
            for layer, projection in sorted(projections):
                names = (f"{layer}.{n}.{projection}.weight" for n in range(place.shape[0]))
                missing += [name for name in names if name not in self.places]
        if missing:
            more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ValueError(f"{self._name} lacks the tensor {missing[0]}{more}.")

    def _require_whole_experts(self) -> None:
        roles = defaultdict(set)
        for weight in self._matrices.values():
            roles[weight.layer].add(weight.role)
        for layer, found in roles.items():
            if layer and len(found) < 2:
                raise ValueError(
                    f"blockq cannot tell the up and down projections of {layer} apart."
                )

    def _keep_tables_once(self, tied: list[tuple[nn.Module, nn.Module]]) -> str | None:
        """Keep a tied table once, under its embedding's name, and return the first one's."""
        stored = [(self._tensor_of(table), self._tensor_of(head), table) for table, head in tied]
        read = self.checkpoint.tensor  # by checksum, so that one table is in memory at a time
        if any(e and h and checksum(read(e)) != checksum(read(h)) for e, h, _ in stored):
            if not all(embedding and head for embedding, head, _ in stored):
                raise ValueError(
                    f"config.json ties several heads, and {self._name} stores only some of them."
                )
            if self.config.get("tie_word_embeddings") is False and not config_ties(self.config):
                self.config_ties = False  # though T5's class ties regardless
            else:
                self._untie()
            return None
        for embedding, head, table in stored:
            if embedding and head:
                del self._kept[head], self.places[head]
            elif head:
                self._kept[head] = f"{self._locator.name_of(table)}.weight"
                self.places[head] = self.places[head]._replace(layer=table)
        names = (
            self._kept[embedding or head] for embedding, head, _ in stored if embedding or head
        )
        return next((name.removesuffix(".weight") for name in names), None)

    def _untie(self) -> None:
        self.config = float_config(self.config, tie=False)
        if scales := getattr(self.model.config, "scale_decoder_outputs", None):
            self.config["scale_decoder_outputs"] = scales  # which T5 takes from the tie
        cause = "config.json ties the head to the embedding, but the stored head is different"
        # The one flag governs every tie, such as that of BART's encoder and decoder.
        if missing := Places(self._build(self.config)).unfilled(self.places.values()):
            raise ValueError(
                f"{cause}, so the model must be untied. That needs {', '.join(missing)} "
                "too. Store each as a copy of the tensor that it is tied to, or remove the head."
            )
        logger.warning("blockq: %s, so both tables are kept.", cause)

    def _tensor_of(self, layer: nn.Module) -> str:
        places = self.places.items()
        return next((t for t, p in places if p.layer is layer and _leaf(p) == "weight"), "")

    def _weight(self, tensor: str) -> Weight | None:
        place, name = self.places[tensor], self._kept[tensor].removesuffix(".weight")
        if len(place.shape) < 2:
            return None
        if expert := _expert(tensor):
            is_down = is_down_projection(place.parameter) or is_down_projection(name)
            return Weight(name, Role.EXPERT_DOWN if is_down else Role.EXPERT_UP, expert["layer"])
        if _is_stack(place):
            return self._stack(tensor, name, place)
        if _leaf(place) == "weight" and (role := self._role_of(place)):
            return Weight(name, role, is_transposed=isinstance(place.layer, Conv1D))
        if "Expert" in type(place.layer).__name__ and "bias" not in _leaf(place):
            return Weight(name, Role.LINEAR, is_storable=False)
        return None

    def _role_of(self, place: Place) -> Role | None:
        if place.layer in self._heads:
            return Role.HEAD
        if isinstance(place.layer, nn.Linear | Conv1D):
            return Role.LINEAR
        # Tables of positions and token types stay in float. Gemma has a second one of tokens.
        is_of_tokens = (
            isinstance(place.layer, nn.Embedding)
            and is_token_table(place.parameter)
            and any(place.shape[0] == len(table.weight) for table in self._embeddings)
        )
        return Role.EMBEDDING if is_of_tokens or place.layer in self._embeddings else None

    def _stack(self, tensor: str, name: str, place: Place) -> Weight:
        layer = place.layer
        is_unusual = getattr(layer, "has_bias", False) or _is_interleaved(layer)
        if is_unusual and self.model.config.model_type != GPT_OSS:  # vLLM could not load them
            return Weight(name, Role.LINEAR, is_storable=False)
        is_transposed = _lies_transposed(layer) ^ (self._headers[tensor].shape != place.shape)
        experts = name.rpartition(".")[0].removesuffix(".experts") + ".experts"
        role = Role.EXPERT_DOWN if is_down_projection(place.parameter) else Role.EXPERT_UP
        return Weight(name, role, experts, is_transposed, _projections(place))


def _lies_transposed(experts: nn.Module) -> bool:
    """The shapes of a gated pair tell which way it lies: [2I, H] and [H, I], or not."""
    if not hasattr(experts, "gate_up_proj"):
        return bool(getattr(experts, "is_transposed", False))
    up, down = experts.get_parameter("gate_up_proj"), experts.get_parameter("down_proj")
    return up.shape[1] != 2 * down.shape[2]


def _is_interleaved(experts: nn.Module) -> bool:
    return not getattr(experts, "is_concatenated", True)


def _projections(stack: Place) -> tuple[str, ...]:
    """Name each expert's modules. Gate and up rows that alternate stay in one."""
    return (_leaf(stack),) if _is_interleaved(stack.layer) else STACKS[_leaf(stack)]


def _leaf(place: Place) -> str:
    return place.parameter.rpartition(".")[2]


def _is_stack(place: Place) -> bool:
    return len(place.shape) == 3 and _leaf(place) in STACKS


def _stacked_on_loading(tensor: str, place: Place) -> re.Match[str] | None:
    return _expert(tensor) if _is_stack(place) else None


def _expert(tensor: str) -> re.Match[str] | None:
    module, _, leaf = tensor.rpartition(".")
    return EXPERT.fullmatch(module) if leaf == "weight" else None
