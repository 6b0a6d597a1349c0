"""A tensor that is read anew for each use, so that a model of them is never whole in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Read = Callable[[torch.device], Tensor]

aten = torch.ops.aten
_HOST = torch.device("cpu")
# What transformers does to a stored tensor to make a parameter of it.
_REARRANGEMENTS = {
    *(aten.alias, aten.detach, aten.clone, aten._to_copy, aten.cat, aten.stack),
    *(aten.t, aten.transpose, aten.permute, aten.view, aten._unsafe_view, aten.slice),
    *(aten.split, aten.split_with_sizes, aten.select, aten.unbind),
}


class DeferredTensor(Tensor):
    """Passes for a tensor on the host. Rearranging gives another, and all else reads the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, read: Read) -> Self:
        return cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=_HOST
        )

    def __init__(self, like: Tensor, read: Read) -> None:
        """`like` is on the meta device."""
        self.like, self.read = like, read

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ValueError(f"The model changes an FP8 or FP4 weight in place, with {func}.")
        stays_on_host = torch.device(options.get("device") or _HOST) == _HOST
        if func.overloadpacket not in _REARRANGEMENTS or not stays_on_host:
            # A module may multiply by the weight of a child that it never calls, as Mamba's does.
            devices = (x.device for x in tree_leaves(args) if torch.is_tensor(x))
            read = partial(values_of, device=next((d for d in devices if d != _HOST), _HOST))
            return func(*tree_map_only(cls, read, args), **options)
        options.pop("device", None)

        def run(device: torch.device) -> Any:
            return func(*tree_map_only(Tensor, partial(values_of, device=device), args), **options)

        shapes = tree_map_only(
            Tensor, lambda x: x.like if isinstance(x, cls) else x.to("meta"), args
        )
        like = func(*shapes, **options)
        if isinstance(like, Tensor):
            return cls(like, run)
        return [cls(part, lambda to, n=n: run(to)[n]) for n, part in enumerate(like)]  # type: ignore[misc]


def values_of(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """Without a device, a deferred tensor is read to the host, and any other stays where it is."""
    return tensor.read(device or _HOST) if isinstance(tensor, DeferredTensor) else tensor.to(device)


def read_for_each_call(model: nn.Module) -> None:
    """Let a module have its deferred parameters' values only while it runs, where its input is."""
    for module in model.modules():
        names = [n for n, each in module._parameters.items() if isinstance(each, DeferredTensor)]
        if deferred := {name: module._parameters.pop(name) for name in names}:
            vars(module).update(deferred)  # where `to` passes them by
            module.register_forward_pre_hook(partial(_read, deferred), with_kwargs=True)
            module.register_forward_hook(partial(_forget, deferred), always_call=True)


def _read(deferred: dict[str, Any], module: nn.Module, *inputs: Any) -> None:
    device = next(filter(torch.is_tensor, tree_leaves(inputs))).device
    vars(module).update({name: each.read(device) for name, each in deferred.items()})


def _forget(deferred: dict[str, Any], module: nn.Module, *_: Any) -> None:
    vars(module).update(deferred)
