"""The quantized model: a checkpoint's matrices, and the parameters that they stand for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from blockq_kernels import QuantizedMatrix
from blockq_kernels.slicing import stack
from vllm_blockq.calibration.layered import SHELL, LayeredModel, Tensors
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.places import Place, Places
from vllm_blockq.modules import EXPERT, PROJECTIONS

Values = Mapping[str, Any]  # matrices by module and gains by tensor, under their stored names


@dataclass(frozen=True)
class Slot:
    """A parameter that is stored as matrices: one, or a few for each expert, one below another."""

    parameter: str  # within its part
    layer: Any
    modules: list[list[str]]

    @property
    def name(self) -> str:
        return self.modules[0][0]

    @property
    def names(self) -> list[str]:
        return [name for expert in self.modules for name in expert]

    @property
    def is_stack(self) -> bool:
        return hasattr(self.layer, "has_gate")

    def upright(self, parameter: Tensor) -> Tensor:
        """View the parameter as [expert, N, K]."""
        experts = parameter if self.is_stack else parameter[None]
        return experts.mT if self._is_transposed else experts

    def joined(self, values: Values) -> QuantizedMatrix:
        """Give the matrices, which share a format, as one tall one."""
        return stack([values[name] for name in self.names])

    def assemble(self, whole: Tensor) -> Tensor:
        """View the floats of the tall matrix as the parameter."""
        if self.is_stack:
            whole = whole.unflatten(0, (len(self.modules), -1))
        return whole.mT if self._is_transposed else whole

    @property
    def _is_transposed(self) -> bool:
        return bool(self.layer.is_transposed) if self.is_stack else isinstance(self.layer, Conv1D)


class Student:
    """Making one takes over `model`, the float original."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.dtype, self.weights = model.dtype, model.num_parameters()
        self.vocabulary = model.config.get_text_config().vocab_size
        self._places = Places(model)
        self.model = LayeredModel(model, device)
        self.slots: dict[int, list[Slot]] = defaultdict(list)
        self.gains: dict[int, dict[str, str]] = defaultdict(dict)  # stored names, by parameter

    def take(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Place the matrices and gains of the model's checkpoint, and give their values."""
        self.slots.clear()
        vectors = (name for name, header in checkpoint.floats.items() if len(header.shape) == 1)
        placed = {name: self._places.place_of_module(name) for name in checkpoint.modules}
        placed |= {name: self._places.place_of(name) for name in vectors}
        members: dict[Place, list[str]] = defaultdict(list)
        for name, place in placed.items():
            if place and (name in checkpoint.modules or _is_gain(place)):  # a draft's has no place
                members[place].append(name)
        homes = {
            id(parameter): (part, name)
            for part in (SHELL, *range(len(self.model.layers)))
            for name, parameter in self.model.part(part).named_parameters()
        }
        values: dict[str, Any] = {}
        for place, names in members.items():
            part, parameter = homes[id(getattr(place.layer, place.parameter.rpartition(".")[2]))]
            if names[0] in checkpoint.modules:
                self.slots[part].append(Slot(parameter, place.layer, _by_expert(names, place)))
                values |= {name: checkpoint.matrix(name) for name in names}
            else:
                self.gains[part][parameter] = names[0]
                values[names[0]] = checkpoint.tensor(names[0])
        return values

    def lookups(self) -> list[str]:
        """List the tables that are not also the head."""
        head = self.model.shell.get_output_embeddings()
        tables = (slot for slot in self.slots[SHELL] if isinstance(slot.layer, nn.Embedding))
        return [slot.name for slot in tables if slot.layer.weight is not head.weight]

    def tensors(self, part: int, values: Values) -> Tensors:
        joined = self.joined(part, values)
        own = self.assemble(part, lambda name: self.floats_of(joined[name]))
        return self.model.floats(part, but=own) | own

    def joined(self, part: int, values: Values) -> dict[str, Any]:
        """Give a part's gains, and one matrix for each slot, under its name."""
        gains = {name: values[name] for name in self.gains[part].values()}
        return gains | {slot.name: slot.joined(values) for slot in self.slots[part]}

    def assemble(self, part: int, floats_of: Callable[[str], Tensor]) -> Tensors:
        """Give the parameters that a part's slots and gains stand for, from the floats of each."""
        own = {slot.parameter: slot.assemble(floats_of(slot.name)) for slot in self.slots[part]}
        for parameter, name in self.gains[part].items():
            own[parameter] = floats_of(name).to(
                self.model.part(part).get_parameter(parameter).dtype
            )
        return own

    def floats_of(
        self,
        value: QuantizedMatrix | Tensor,
        scales: Tensor | None = None,
        left: Tensor | None = None,
    ) -> Tensor:
        """Dequantize on the device. Other `scales` or another `left` factor get gradients."""
        value = value.to(self.model.device)
        if isinstance(value, Tensor):
            return value
        fields = value.fields(slice(None))
        # The steps stay integers: that is fewer bytes to pass over, and to keep for the gradient.
        codes = fields.codes.short() if value.bits == 8 else fields.codes.view(torch.int8)
        steps = codes.sub_(fields.zeros[..., None].to(codes.dtype))
        scales = (value.scales if scales is None else scales).to(self.dtype)
        weights = (steps * scales[..., None]).flatten(1)
        if weights.shape[1] > value.columns:  # even a whole slice would copy its gradient
            weights = weights[:, : value.columns]
        if (correction := value.correction) is None:
            return weights
        # With the mean as one more direction, the sum is rounded once.
        left = nn.functional.pad(correction.left if left is None else left, (0, 1), value=1)
        right = torch.cat([correction.right, correction.mean[None]])
        return torch.addmm(weights, left.to(self.dtype), right.to(self.dtype))


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _is_gain(place: Place) -> bool:
    is_weight = place.parameter.endswith(".weight") and not place.is_converted
    return is_weight and is_norm(place.layer)


def _by_expert(names: Iterable[str], place: Place) -> list[list[str]]:
    """Order the matrices of one parameter: each expert's gate, and then its up projection."""
    first, *_ = names = list(names)
    is_expert, is_stack = bool(EXPERT.fullmatch(first)), hasattr(place.layer, "has_gate")
    if is_expert != is_stack or (place.is_converted and not is_stack):
        raise ValueError(
            f"blockq cannot calibrate {first}, which transformers holds in a way of its own. "
            "Leave it in float with --skip, or quantize without calibration."
        )
    experts: dict[int, dict[str, str]] = defaultdict(dict)
    for name in names:
        found = EXPERT.fullmatch(name)
        number, projection = (int(found["number"]), found["projection"]) if found else (0, "")
        experts[number][PROJECTIONS.get(projection, projection)] = name
    return [[experts[n][projection] for projection in sorted(experts[n])] for n in sorted(experts)]
