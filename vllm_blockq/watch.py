"""Finding the model around our layers, which is all that vLLM shows a quantization method."""

from itertools import chain

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from vllm_blockq import audit


class ModelWatch:
    """Follows layers up the tree while a model is built, and marks its weights as unloaded.

    A module that holds none of the followed layers is never touched.
    """

    def __init__(self) -> None:
        self._layers: set[nn.Module] = set()
        self._ancestors: set[nn.Module] = set()
        self._hook = register_module_module_registration_hook(self._on_attach)

    def follow(self, layer: nn.Module) -> None:
        self._layers.add(layer)

    def stop(self) -> nn.Module:
        """Let go of everything, and return the whole model."""
        self._hook.remove()
        model = max(self._ancestors, key=lambda module: len(list(module.modules())))
        self._layers.clear()
        self._ancestors.clear()
        return model

    def _on_attach(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None or self._layers.isdisjoint(chain(parent.modules(), child.modules())):
            return
        self._ancestors.add(parent)
        for weight in chain(parent.parameters(), child.parameters()):
            audit.mark_unloaded(weight)
