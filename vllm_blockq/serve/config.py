"""blockq as vLLM sees it: a quantization config that hands each layer its method.

Every vLLM process imports this, so whatever pulls in vLLM's layers is imported where it is used.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    QuantizeMethodBase,
)

from vllm_blockq.checkpoint.formats import source_format
from vllm_blockq.checkpoint.formats.base import SourceFormat
from vllm_blockq.checkpoint.formats.settings import has_codes, read_side_file
from vllm_blockq.checkpoint.limits import require_within_limits
from vllm_blockq.checkpoint.manifest import METHOD, Manifest
from vllm_blockq.modules import HEAD, Module, Role, is_embedding, is_head
from vllm_blockq.plan import check_patterns, plan
from vllm_blockq.recipe import Recipe, ServingOptions
from vllm_blockq.serve.guards.settings import refuse_contradiction, require_tested_vllm
from vllm_blockq.serve.names import CheckpointNames

if TYPE_CHECKING:
    from vllm_blockq.serve.loader import ModelLoad


class BlockqConfig(QuantizationConfig):
    def __new__(cls) -> Self:
        from vllm_blockq.serve.layers.embedding import register_tables
        from vllm_blockq.serve.loader import register_loaders

        # This runs in the workers too, which unpickle the config, and in no process without one.
        register_tables()
        register_loaders()
        return super().__new__(cls)

    def __init__(self) -> None:
        super().__init__()
        self.options = ServingOptions()
        self.manifest: Manifest | None = None  # of a checkpoint that is already quantized
        self.source_format: SourceFormat | None = None  # of one that another tool quantized
        self.names = CheckpointNames({})
        self.has_latent_cache = False  # of MLA, and with scales
        self.load: ModelLoad | None = None  # the latest, which the loader begins

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"load": None}

    @property
    def recipe(self) -> Recipe:
        return self.options.recipe

    def get_name(self) -> str:
        return "blockq"

    # These two let everything through to `require_supported_settings`, which says what to do.
    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        stored = cls()
        if config.get("quant_method") == METHOD:
            stored.manifest = Manifest.parse(config)
            stored.names = CheckpointNames.of_manifest(stored.manifest)
        else:
            try:
                stored.source_format = source_format(config)
            except ValueError as error:
                advice = "To let vLLM try it, leave out --quantization blockq."
                raise ValueError(f"{error} {advice}") from None
        return stored

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Claim a quantized checkpoint only on request, so that `from_config` gets to answer."""
        if hf_config is not None and METHOD in (user_quant, hf_quant_cfg.get("quant_method")):
            require_within_limits(hf_config.to_dict())
        return "blockq" if user_quant == "blockq" else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        from vllm_blockq.serve.download import stored_headers

        require_tested_vllm()
        require_within_limits(hf_config.to_dict())
        self.options = ServingOptions.parse(getattr(hf_config, "blockq", {}))
        if not (self.manifest or self.source_format):
            self._take_side_file(model_name, hf_config, revision)
        if self.source_format:
            tensors = stored_headers(model_name, revision)
            if (tie := self.source_format.tie(tensors)) is not None:
                hf_config.tie_word_embeddings = tie
                hf_config.get_text_config().tie_word_embeddings = tie
        elif self.manifest:
            refuse_contradiction(self.recipe, self.manifest)
        elif self.recipe.has_patterns:
            self.names = CheckpointNames.of_headers(stored_headers(model_name, revision))
            if self.names.modules:
                self._check_patterns_early()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.names.add_renaming(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> Any:
        from vllm_blockq.serve.cache_scales import mapper_for_latent_cache

        if self.has_latent_cache:
            return mapper_for_latent_cache()
        return super().get_cache_scale_mapper()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm_blockq.serve.cache_scales import method_for_attention
        from vllm_blockq.serve.loader import LAYERS, method_outside_load

        if not isinstance(layer, LAYERS):
            return method_for_attention(layer, self)
        if self.load is None or self.load.finished:
            return method_outside_load(layer, self)
        return self.load.method_for(layer, prefix)

    def _check_patterns_early(self) -> None:
        """Check the patterns against the stored names, before any worker starts."""
        matrices = sorted({HEAD, *self.names.matrices, *self.names.stacks})
        # Each is a layer to itself here, as only the model tells what is fused.
        modules = (
            Module(name, Role.HEAD if is_embedding(name) or is_head(name) else Role.LINEAR, name)
            for name in matrices
        )
        check_patterns(self.recipe, plan(modules, self.recipe, tied=False), self.names.modules)

    def _take_side_file(self, model: str, hf_config: Any, revision: str | None) -> None:
        """Take the settings of early AutoGPTQ and AutoAWQ, which left config.json as it was."""
        from vllm_blockq.serve.download import stored_headers, stored_json

        settings = read_side_file(partial(stored_json, model, revision))
        if settings and has_codes(stored_headers(model, revision)):
            hf_config.quantization_config = settings
            self.source_format = source_format(settings)
