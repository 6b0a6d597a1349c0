"""Serving a checkpoint that is already quantized."""

from collections.abc import Iterator

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import DefaultModelLoader

from vllm_blockq.checkpoint.folder import CONFIG
from vllm_blockq.checkpoint.formats import open_checkpoint
from vllm_blockq.checkpoint.formats.base import Checkpoint
from vllm_blockq.checkpoint.formats.settings import MODELOPT_FILE, method_of, settings_of
from vllm_blockq.checkpoint.manifest import METHOD
from vllm_blockq.checkpoint.shards import Damaged
from vllm_blockq.serve.cache_scales import cache_scales_for, require_cache_scales_loaded
from vllm_blockq.serve.download import EngineFolder, stored_json
from vllm_blockq.serve.sharding import ProxyTensor, RowSource

logger = init_logger("vllm.blockq")


class StoredLoader(DefaultModelLoader):
    """Offers a model proxy tensors if its checkpoint is quantized, and is vLLM's own if not."""

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        if not (is_stored(model_config) or _is_quantized_but_built_in_float(model, model_config)):
            super().load_weights(model, model_config)
            return
        source = RowSource(open_served(model_config, self.load_config), model_config.dtype)
        _offer_all(source, model)
        _refuse_leftovers(source)
        require_cache_scales_loaded(model)
        if source.dequantized:
            logger.warning(
                "blockq: %d quantized modules, such as %s, are held in float, as the model does "
                "not load them into a layer that blockq can run.",
                *(len(source.dequantized), min(source.dequantized)),
            )

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Iterator[tuple[str, Tensor]]:
        """What a reload reads. Not a generator, so that a refusal comes before any change."""
        if not is_stored(model_config):
            return super().get_all_weights(model_config, model)
        if any(getattr(vars(m).get("quant_method"), "dummy", False) for m in model.modules()):
            raise ValueError(
                "blockq cannot reload a quantized checkpoint over dummy weights. Start without "
                "--load-format dummy."
            )
        checkpoint = open_served(model_config, self.load_config)
        served = getattr(get_current_vllm_config().quant_config, "manifest", None)
        if served is None or checkpoint.manifest.modules != served.modules:
            raise ValueError(
                f"blockq cannot reload {model_config.model}, whose modules or formats differ from "
                "those being served. Start a new engine on it."
            )
        checkpoint.verify()
        return _weights(RowSource(checkpoint, model_config.dtype), model)


def is_stored(model: ModelConfig) -> bool:
    if model.quantization == METHOD and settings_of(model.hf_config.to_dict()) is not None:
        return True
    # vLLM keeps the old config through a reload, and may cut a draft's out of its target's.
    settings = settings_of(stored_json(model.model, model.revision, CONFIG) or {})
    if settings is None and model.quantization == METHOD:
        settings = stored_json(model.model, model.revision, MODELOPT_FILE)
    return settings is not None and METHOD in (model.quantization, method_of(settings))


def _is_quantized_but_built_in_float(model: nn.Module, model_config: ModelConfig) -> bool:
    """Tell a draft that has a quantization of its own, and that vLLM builds with its target's."""
    if model_config.quantization in (None, METHOD):
        return False
    configs = (layer.quant_config for layer in model.modules() if isinstance(layer, LinearBase))
    return {config.get_name() for config in configs if config is not None} == {METHOD}


def open_served(model: ModelConfig, load: LoadConfig) -> Checkpoint:
    """Open the quantized checkpoint that an engine serves."""
    checkpoint = open_checkpoint(EngineFolder(model, load))
    if checkpoint.method is None:
        raise ValueError(
            f"{model.model} is in float, and not a blockq or other quantized checkpoint, which "
            "this engine is set up for. Start a new engine on it, with no quantization_config."
        )
    return checkpoint


def _offer_all(source: RowSource, model: nn.Module) -> None:
    """Load a model, and name the tensor at fault: vLLM meets a wrong shape with a bare assert."""
    on_offer = None

    def weights() -> Iterator[tuple[str, Tensor]]:
        nonlocal on_offer
        for name, weight in _weights(source, model):
            on_offer = f"{name} of shape {list(weight.shape)}"
            yield name, weight
            on_offer = None  # a tensor that cannot be read is no fault of the one before

    try:
        model.load_weights(weights())  # type: ignore[operator]
    except (AssertionError, AttributeError, LookupError, RuntimeError, ValueError) as error:
        if on_offer is None or isinstance(error, Damaged):
            raise
        raise ValueError(
            f"The model that config.json describes cannot load {on_offer}. "
            f"{type(error).__name__}: {error}"
        ) from error


def _weights(source: RowSource, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that the float checkpoint would have."""
    source.floats_on_offer -= _filler_biases(source.checkpoint, model)
    reader = source.reader
    modules = {f"{module}.weight": module for module in source.modules}
    scales = cache_scales_for(model, source.checkpoint.manifest)

    def read(name: str) -> Tensor:
        if name in scales:
            return scales[name]
        return ProxyTensor.of(source, modules[name]) if name in modules else reader.tensor(name)

    return ((name, read(name)) for name in sorted([*source.floats_on_offer, *modules, *scales]))


def _filler_biases(checkpoint: Checkpoint, model: nn.Module) -> set[str]:
    """The biases of zeros that a tool has given to layers which have none."""
    biased = {
        f"{module}.bias"
        for layer in model.modules()
        if any(name.endswith("bias") for name, _ in layer.named_parameters(recurse=False))
        for module in vars(layer).get("blockq_modules", ())
    }
    return set(filter(checkpoint.is_filler, checkpoint.floats.keys() - biased))


def _refuse_leftovers(source: RowSource) -> None:
    """Refuse a matrix that is too large, of which vLLM would take its shard and drop the rest."""
    parallel = get_current_vllm_config().parallel_config
    ranks = parallel.world_size_across_dp // parallel.pipeline_parallel_size
    for name, taken in source.taken.items():
        module = source.modules[name]
        if taken * ranks < module.rows * module.columns:
            raise ValueError(
                f"The checkpoint stores {name} as {module.rows} x {module.columns}, which is "
                "larger than in the model that config.json describes."
            )
