"""The loader, which sees a model from its first layer being built to its last check.

vLLM shows a quantization config single layers, and only a loader the model. A config cannot choose
its loader, so ours is mixed into that of every load format, and hands other models on.
"""

import logging
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import ref

from torch import distributed, nn
from vllm.config import ModelConfig, VllmConfig, get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.logger import init_logger, suppress_logging
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.weight_tying import maybe_retie_word_embeddings
from vllm.plugins import load_general_plugins

from blockq_kernels.format import Format
from blockq_kernels.slicing import stacked_format
from vllm_blockq.activations import ActivationWidth
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.manifest import METHOD, Manifest
from vllm_blockq.modules import (
    GPT_OSS,
    HEAD,
    Module,
    Role,
    config_ties,
    is_pooling_head,
    tied_table,
)
from vllm_blockq.plan import Plan, check_options, check_patterns, plan
from vllm_blockq.recipe import Recipe
from vllm_blockq.serve import cache_key, fusion, gpt_oss
from vllm_blockq.serve.config import BlockqConfig
from vllm_blockq.serve.download import stored_headers
from vllm_blockq.serve.drafts import method_for_draft
from vllm_blockq.serve.guards import experts, models, weights
from vllm_blockq.serve.guards.settings import STORED_LOAD_FORMATS, require_supported_settings
from vllm_blockq.serve.layers.embedding import BlockqTableMethod, install_table, share_if_equal
from vllm_blockq.serve.layers.linear import BlockqLinearMethod, StoredLinearMethod
from vllm_blockq.serve.layers.moe import BlockqExpertsMethod, StoredExpertsMethod
from vllm_blockq.serve.layers.packed import method_of
from vllm_blockq.serve.layers.split import SplitLinearMethod, StoredSplitLinearMethod
from vllm_blockq.serve.names import CheckpointNames
from vllm_blockq.serve.stored import StoredLoader, open_served
from vllm_blockq.serve.summary import summarize, summarize_activations

logger = init_logger("vllm.blockq")  # vLLM prints only the loggers below its own

LAYERS = (LinearBase, RoutedExperts, VocabParallelEmbedding)


def register_loaders() -> None:
    """Mix `BlockqLoader` into the loader of each load format that lacks it."""
    load_general_plugins()  # which bring load formats, and a worker unpickles its config before
    with suppress_logging(logging.WARNING):  # that the names are taken
        # vLLM has no public list of the formats.
        for name, base in list(model_loader._LOAD_FORMAT_TO_MODEL_LOADER.items()):
            if not issubclass(base, BlockqLoader):
                stored = (StoredLoader,) if name in STORED_LOAD_FORMATS else ()
                loader = type(f"Blockq{base.__name__}", (BlockqLoader, *stored, base), {})
                model_loader.register_model_loader(name)(loader)


class BlockqLoader(model_loader.BaseModelLoader):
    """Runs a `ModelLoad` around another loader's two steps, if the model is blockq's."""

    _load: "ModelLoad | None" = None

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        # vLLM builds most drafts under the config of their target.
        is_draft = model_config is not vllm_config.model_config
        is_ours = isinstance(vllm_config.quant_config, BlockqConfig) and not is_draft
        self._load = ModelLoad(vllm_config) if is_ours else None
        model: nn.Module = super().create_model(vllm_config, model_config, prefix)
        if self._load:
            self._load.prepare(model)
        return model

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        if self._load and not self._load.finished:
            self._load.finish(model)


def method_outside_load(layer: nn.Module, config: BlockqConfig) -> QuantizeMethodBase | None:
    """Give a draft's layer its method, and refuse any other that no loader of ours is building.

    The loader cannot answer for drafts. Under a float target, vLLM has made the draft's loader by
    the time that the draft makes the process's first blockq config.
    """
    engine = get_current_vllm_config()
    speculation, target = engine.speculative_config, engine.quant_config
    draft = getattr(speculation, "draft_model_config", None)
    has_draft = draft is not None and draft is not engine.model_config
    if has_draft and not isinstance(target, BlockqConfig):
        return method_for_draft(layer, speculation, None)
    if has_draft and target.load and target.load.finished:
        return method_for_draft(layer, speculation, target.load.packed_lookup)
    require_supported_settings(engine, is_stored=bool(config.manifest or config.source_format))
    raise ValueError(
        "blockq packs and checks a model in its loader, and this one is built outside it. Load it "
        "with vLLM's get_model. A custom load format must be registered before the engine is "
        "configured, as by a plugin, and must build its model with the loader's create_model."
    )


class ModelLoad:
    """One model's load. It plans each layer as that is built, and keeps `plan` for them all.

    In a foreign checkpoint, the recipe quantizes what is in FP8, and the tables that are in float.
    """

    def __init__(self, engine: VllmConfig) -> None:
        self._config = config = engine.quant_config
        is_stored = bool(config.manifest or config.source_format)
        require_supported_settings(engine, is_stored=is_stored)
        fusion.prepare(engine)
        self._engine = engine
        self._model_config = model = engine.model_config
        self._dummy = engine.load_config.load_format == "dummy"
        self._foreign = _read_foreign(config, engine) if config.source_format else None
        if not (self._foreign or config.names.modules or self._dummy):
            # vLLM parses files here that its loader may never open, and reports on those it does.
            with suppress(MemoryError, OverflowError, ValueError, struct.error):
                headers = stored_headers(model.model, model.revision)
                config.names = CheckpointNames.of_headers(headers)
        self.finished = False
        self.plan: Plan = {}
        self._asked: Plan = {}  # the part of the plan that the recipe decided
        self._recipe: Recipe = config.recipe
        self._manifest: Manifest | None = config.manifest
        self._names: CheckpointNames = config.names
        self._takes_adapters = engine.lora_config is not None
        # vLLM unties a tied model whose checkpoint stores the head, and reties only float tables.
        self._stores_tied_head = model.word_embeddings_untied_by_checkpoint
        self._tied = self._stores_tied_head or any(
            config_ties(each.to_dict()) for each in (model.hf_config, model.hf_text_config)
        )
        self._packed_lookup: ref[VocabParallelEmbedding] | None = None
        # vLLM builds a draft on the last stage alone.
        is_split = engine.parallel_config.pipeline_parallel_size > 1
        self._has_other_stages = is_split and model.runner_type != "draft"
        self._embeddings: list[Module] = []  # a head may be tied to the first
        self._has_met_experts = False
        self._is_gpt_oss = model.hf_config.model_type == GPT_OSS
        self._device = engine.device_config.device
        self._readers = models.WeightReaders(engine)
        config.load = self

    @property
    def packed_lookup(self) -> VocabParallelEmbedding | None:
        return self._packed_lookup() if self._packed_lookup else None

    def method_for(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, LinearBase):
            return self._linear_method(layer, prefix)
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        return self._table_method(layer, prefix)

    def prepare(self, model: nn.Module) -> None:
        """Make a built model ready for its weights."""
        if not self._has_met_experts:
            experts.refuse_hidden_experts(model)
        weights.prepare_audit(model)
        if self._is_gpt_oss and self._has_met_experts:
            gpt_oss.take_over_loading(model)
        for layer in model.modules():
            if isinstance(method := method_of(layer), BlockqLinearMethod):
                method.expect_weights(layer)
        reload.record_metadata_for_reloading(model)  # again, with the weight loaders wrapped

    def finish(self, model: nn.Module) -> None:
        """Install the packed weights that are still to come, and check the whole model."""
        self.finished = True
        # vLLM would take these two steps next, but then hides a CPU's float weights at once.
        reload.finalize_layerwise_processing(model, self._model_config)
        maybe_retie_word_embeddings(model, self._model_config)
        self._check_patterns(model)
        # A model may drop a layer that it has built, as a classifier does its LM head.
        kept = (name for m in model.modules() for name in vars(m).get("blockq_modules", ()))
        self.plan = {name: self.plan[name] for name in kept}
        if self._model_config.using_transformers_backend():
            models.require_faithful_backend(model)
        for layer in model.modules():
            if isinstance(method := method_of(layer), StoredLinearMethod | StoredExpertsMethod):
                method.install(layer)
        self._install_tables(model)
        models.repair(model, self._device)
        self._readers.refuse_any_in(model)
        weights.require_floats_loaded(model)
        if self._takes_adapters:
            models.refuse_adapters_on_tables(model, self._tied)
        fusions = fusion.fuse(model, self._engine)
        cache_key.record_layouts(model, self._model_config, fusions)
        logger.info("%s", summarize(model))
        logger.info("%s", fusions)
        if self._config.options.activation_bits == 8:
            logger.info("%s", summarize_activations(model))

    def _linear_method(self, layer: LinearBase, prefix: str) -> QuantizeMethodBase:
        parts = self._names.of_linear(prefix, self._config.packed_modules_mapping)
        planned = self._plan_layer(layer, [Module(part, Role.LINEAR, prefix) for part in parts])
        formats = {part: format for part, format in planned.items() if format}
        # By default vLLM runs a pooling head in float32, whatever it is called or stored as.
        is_pooling = self._model_config.runner_type == "pooling"
        is_apart = is_pooling_head(prefix) or layer.params_dtype != self._model_config.dtype
        if not formats or (is_pooling and is_apart):
            self.plan |= dict.fromkeys(parts)
            return UnquantizedLinearMethod()
        self._readers.require_packable_linear(prefix)
        is_split = len(set(formats.values())) > 1
        method: type[BlockqLinearMethod] = SplitLinearMethod if is_split else BlockqLinearMethod
        if self._brings_codes(parts[0]):
            method = StoredSplitLinearMethod if is_split else StoredLinearMethod
        return method(formats, self._width(prefix), self._dummy)

    def _experts_method(self, layer: RoutedExperts, prefix: str) -> BlockqExpertsMethod | None:
        self._has_met_experts = True
        projections = weights.projections_of(layer)
        up, down = self._names.of_experts(prefix, layer.global_num_experts, *projections)
        experts.follow_config(layer, self._model_config.hf_text_config)
        weights.refuse_unused(layer)
        modules = [Module(name, Role.EXPERT_UP, prefix) for name in up]
        modules += [Module(name, Role.EXPERT_DOWN, prefix) for name in down]
        formats = self._plan_layer(layer, modules)
        first, second = (_format_of_stack({n: formats[n] for n in names}) for names in (up, down))
        if first is None or second is None:
            if self._is_gpt_oss:
                gpt_oss.require_usual_activation(layer, self._model_config.hf_config)
            return None
        self._readers.require_packable_experts()
        if self._is_gpt_oss:
            gpt_oss.make_plain(layer, self._model_config.hf_config)
        method = StoredExpertsMethod if self._brings_codes(up[0]) else BlockqExpertsMethod
        return method(layer, (first, second), self._width(prefix), self._dummy)

    def _table_method(self, layer: VocabParallelEmbedding, prefix: str) -> BlockqTableMethod | None:
        if layer.org_vocab_size != self._model_config.get_vocab_size():
            return None  # a table of positions or token types
        is_head = isinstance(layer, ParallelLMHead)
        name = self._names.of_table(prefix, (layer.org_vocab_size, layer.embedding_dim), is_head)
        if is_head and self._tied and name not in self._names.modules:
            name = HEAD
        vars(layer)["blockq_modules"] = [name]
        format = self._stored_table_format(name, is_head)
        if format is None and (self._foreign or not self._manifest):
            format = self._asked_table_format(name, is_head)
        self.plan[name] = format
        if format is None:
            return None
        self._readers.require_packable_tables()
        if is_head or self._tied:
            self._readers.require_packable_head()
        return BlockqTableMethod(name, format, self._dummy)

    def _brings_codes(self, module: str) -> bool:
        return not self._dummy and self._manifest is not None and module in self._manifest.modules

    def _width(self, prefix: str) -> ActivationWidth:
        return ActivationWidth(prefix, self._config.options.activation_bits)

    def _plan_layer(self, layer: nn.Module, modules: Sequence[Module]) -> Plan:
        names = [module.name for module in modules]
        vars(layer)["blockq_modules"] = names  # for whatever knows only stored names
        if self._manifest and not (self._foreign and self._foreign.follows_recipe(names)):
            formats = self._stored_formats(names)
        else:
            formats = plan(modules, self._recipe, tied=self._tied)
            self._asked |= formats
        self.plan |= formats
        return formats

    def _stored_formats(self, names: Sequence[str]) -> Plan:
        """Plan a layer as it is stored: packed, if all its modules are quantized.

        Only dummy weights take these formats. Real ones bring their own, and any column order.
        """
        stored = self._manifest.modules if self._manifest else {}
        if not all(name in stored for name in names):
            return dict.fromkeys(names)
        return {name: replace(stored[name].format, reordered=False) for name in names}

    def _stored_table_format(self, name: str, is_head: bool) -> Format | None:
        if (manifest := self._manifest) and is_head and self._tied:
            # vLLM takes a quantized head's placeholder for a stored copy of the tied table.
            is_placeholder = name in manifest.modules and not self._foreign
            if is_placeholder or not self._stores_tied_head:
                if not (manifest.tied_table or self._foreign) and self._stores_head(name):
                    raise ValueError(
                        "The model's config sets tie_word_embeddings, but the checkpoint stores "
                        f"{name} apart from the embedding."
                    )
                # A pooling model is stored without a head, and vLLM builds one only to drop it.
                name = manifest.tied_table or tied_table(manifest.modules) or name
        return self._stored_formats([name])[name]

    def _stores_head(self, name: str) -> bool:
        if name in self._names.modules:
            return True
        headers = stored_headers(self._model_config.model, self._model_config.revision)
        return CheckpointNames.of_headers(headers).has_head

    def _asked_table_format(self, name: str, is_head: bool) -> Format | None:
        role = Role.HEAD if is_head else Role.EMBEDDING
        table = Module(HEAD if is_head and self._tied else name, role)
        # Layers do not tell: a pooling model may drop its head, and others may build none.
        has_head = self._model_config.runner_type != "pooling"
        modules = [*self._embeddings, table]
        self._asked |= plan(modules, self._recipe, tied=self._tied, has_head=has_head)
        if not is_head:
            self._embeddings.append(table)
        return self._asked[table.name]

    def _check_patterns(self, model: nn.Module) -> None:
        """Refuse a pattern that has not reached the built model, though it may match a tensor."""
        if self._foreign and self._foreign.modules:
            check_options(self._recipe, self._of_all_stages(self._asked))
        elif self._recipe.has_patterns and (self._foreign or not self._manifest):
            others: Plan = dict.fromkeys(
                self._names.of_module(name)
                for name, module in model.named_modules()
                if list(module.parameters(recurse=False)) and "blockq_modules" not in vars(module)
            )
            check_patterns(self._recipe, self._of_all_stages(others | self._asked))

    def _of_all_stages(self, own: Plan) -> Plan:
        """Join the plans of a pipeline's stages, as a pattern may be for another's layers."""
        if not (self._has_other_stages and self._recipe != Recipe()):
            return own
        stages = get_pp_group()
        gathered: list[Plan] = [{}] * stages.world_size
        distributed.all_gather_object(gathered, own, group=stages.cpu_group)
        return {name: format for stage in gathered for name, format in stage.items()}

    def _install_tables(self, model: nn.Module) -> None:
        heads: list[VocabParallelEmbedding] = []
        lookups: list[VocabParallelEmbedding] = []
        for name, layer in model.named_modules():
            if isinstance(layer, VocabParallelEmbedding):
                install_table(name, layer)
                if isinstance(layer.quant_method, BlockqTableMethod):
                    (heads if isinstance(layer, ParallelLMHead) else lookups).append(layer)
        self._packed_lookup = ref(lookups[0]) if lookups else None
        if not (self._stores_tied_head and heads and lookups):
            return
        if not share_if_equal(heads[0], lookups[0]):
            logger.warning(
                "blockq: config.json ties the head to the embedding, but the checkpoint stores a "
                "different head, so both tables are kept."
            )


def _format_of_stack(experts: Plan) -> Format | None:
    """One GEMM takes all of these, so it holds stored ones that differ in a format for them all."""
    formats = sorted({format for format in experts.values() if format}, key=str)
    if len(formats) < 2:
        return next(iter(formats), None)
    try:
        held = stacked_format(formats)
    except ValueError as error:
        raise ValueError(f"{min(experts)} runs as one with other experts, and {error}.") from None
    logger.warning_once(
        "blockq: experts that run as one are stored at %s. All are widened to %s, which changes "
        "no weight and costs memory.",
        *(" and at ".join(map(str, formats)), str(held)),
        scope="process",
    )
    return held


def _read_foreign(config: BlockqConfig, engine: VllmConfig) -> Checkpoint:
    """Give a config the manifest and names of a foreign checkpoint, which only its tensors tell."""
    checkpoint = open_served(engine.model_config, engine.load_config)
    if checkpoint.method == METHOD:
        raise ValueError("--hf-overrides cannot change a checkpoint's quant_method.")
    config.manifest = checkpoint.manifest
    shapes = {name: header.shape for name, header in checkpoint.float_headers().items()}
    config.names = CheckpointNames(shapes)
    checkpoint.warn_of_changes(logger)
    return checkpoint
