"""Learning what a module does between its layers, by running it with those layers stubbed.

Its class does not tell: vLLM has scores of nearly equal ones, and rewrites those of transformers.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

# Of a probe's tokens. The large ones would show a clamp.
_SIZES = (1, 1, 30, 1000)
TOKENS = len(_SIZES)


def random_tokens(columns: int, dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(TOKENS, columns, generator=generator, device="cpu")
    return (values * torch.tensor(_SIZES, device="cpu")[:, None]).to(device, dtype)


def run_stubbed(
    call: Callable[[], Any], outputs: Mapping[nn.Module, Tensor]
) -> tuple[Any, list[tuple[Any, ...]]] | None:
    """The result of `call` while each layer gives its output, and the arguments that each got.

    It is None unless each layer is called once, with no keyword.
    """
    calls: dict[nn.Module, list[tuple[Any, ...]]] = {layer: [] for layer in outputs}

    def stub(layer: nn.Module) -> Callable[..., Any]:
        def forward(*arguments: Any) -> Any:
            calls[layer].append(arguments)
            output = outputs[layer].clone()  # which the module may write to
            return (output, None) if getattr(layer, "return_bias", False) else output

        return forward

    stubs = {(layer, "forward"): stub(layer) for layer in outputs}
    # A module that needs more than it is given here is not one that we can stand in for.
    with suppress(Exception), shadowed(stubs), torch.compiler.set_stance("force_eager"):
        result = call()
        return result, [arguments for (arguments,) in calls.values()]
    return None


@contextmanager
def shadowed(attributes: Mapping[tuple[Any, str], object]) -> Iterator[None]:
    """Give objects other attributes for a while. A module keeps its own children and parameters."""
    before = {key: vars(key[0])[key[1]] for key in attributes if key[1] in vars(key[0])}
    for (owner, name), value in attributes.items():
        vars(owner)[name] = value
    try:
        yield
    finally:
        for owner, name in attributes:
            del vars(owner)[name]
        for (owner, name), value in before.items():
            vars(owner)[name] = value


def agree(got: object, expected: Tensor, tolerance: float = 0) -> bool:
    """Whether each token is as expected, to within this share of its length."""
    if not isinstance(got, Tensor) or got.numel() != expected.numel():
        return False
    got, expected = (each.reshape(TOKENS, -1).double() for each in (got, expected))
    return bool(((got - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all())


def has_no_state_beside(block: nn.Module, *layers: nn.Module) -> bool:
    """Whether these hold all its tensors. Another might do nothing now, and much once reloaded."""

    def tensors(*modules: nn.Module) -> set[Tensor]:
        return {each for module in modules for each in (*module.parameters(), *module.buffers())}

    has_spare_bias = any(getattr(layer, "skip_bias_add", False) for layer in layers)
    return tensors(block) == tensors(*layers) and not has_spare_bias
