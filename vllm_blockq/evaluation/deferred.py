"""A tensor that is read anew for each use, so that a model of them is never whole in memory."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
# What transformers does to a stored tensor to make a parameter of it.
_REARRANGEMENTS = {
    *(aten.alias, aten.detach, aten.clone, aten._to_copy, aten.cat, aten.stack),
    *(aten.t, aten.transpose, aten.permute, aten.view, aten._unsafe_view, aten.slice),
    *(aten.split, aten.split_with_sizes, aten.select, aten.unbind),
}


class DeferredTensor(Tensor):
    """Passes for a tensor on the host. Rearranging gives another, and all else reads the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, read: Callable[[], Tensor]) -> Self:
        return cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )

    def __init__(self, like: Tensor, read: Callable[[], Tensor]) -> None:
        """`like` is on the meta device."""
        self.like, self.read = like, read

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}

        def run() -> Any:
            return func(*tree_map_only(cls, values_of, args), **options)

        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ValueError(f"The model changes an FP8 weight in place, with {func}.")
        stays_on_host = torch.device(options.get("device") or "cpu").type == "cpu"
        if func.overloadpacket not in _REARRANGEMENTS or not stays_on_host:
            return run()
        shapes = tree_map_only(
            Tensor, lambda x: x.like if isinstance(x, cls) else x.to("meta"), args
        )
        like = func(*shapes, **{key: each for key, each in options.items() if key != "device"})
        if isinstance(like, Tensor):
            return cls(like, run)
        return [cls(part, lambda n=n: run()[n]) for n, part in enumerate(like)]  # type: ignore[misc]


def values_of(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, DeferredTensor) else tensor


def read_whole(model: nn.Module) -> None:
    """Give each deferred parameter its values for good. Those that are tied stay so."""
    read: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if isinstance(parameter, DeferredTensor):
            if parameter not in read:
                read[parameter] = nn.Parameter(parameter.read(), requires_grad=False)
            owner, _, leaf = name.rpartition(".")
            model.get_submodule(owner).register_parameter(leaf, read[parameter])
