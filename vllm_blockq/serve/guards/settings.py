"""Refusing the versions, devices and engine settings that packed weights cannot honour.

Nothing else in blockq looks at vLLM's version.
"""

import os

import torch
import vllm
from vllm import envs
from vllm.config import ModelConfig, OffloadConfig, SpeculativeConfig, VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from blockq_kernels.runtime.device import require_supported
from vllm_blockq.checkpoint.manifest import Manifest
from vllm_blockq.recipe import Recipe

logger = init_logger("vllm.blockq")

OLDEST, NEWEST = (0, 32), (0, 36)
_ANY_VERSION = "BLOCKQ_ALLOW_UNTESTED_VLLM"

STORED_LOAD_FORMATS = ("auto", "hf", "safetensors")
_OWN_FORMATS = (*STORED_LOAD_FORMATS, "dummy")
_OF_MISTRALS_FORMAT = {"PixtralForConditionalGeneration", "MistralLarge3ForCausalLM"}
_RELOAD_MODE = "VLLM_RELOAD_MODE"
# The others write a trainer's floats straight into the layers' memory.
_TRANSFERS_THROUGH_LOADERS = ("nccl", "ipc")
# These restore a finished model's tensors, so no layer would get to quantize its own.
_RESTORING_LOAD_FORMATS = (
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)


def require_supported_settings(engine: VllmConfig, is_stored: bool) -> None:
    _require_supported_device(engine.model_config)
    _refuse_offload(engine.offload_config)
    _require_supported_load_format(engine.load_config.load_format, is_stored)
    _require_supported_draft_format(engine.speculative_config)
    if is_stored and set(engine.model_config.architectures) & _OF_MISTRALS_FORMAT:
        raise ValueError(
            "blockq reads a quantized checkpoint in Hugging Face's format, and vLLM has built this "
            "model from Mistral's params.json. Pass --config-format hf."
        )
    if getattr(engine, "model_share_config", None):
        raise ValueError(
            "blockq cannot share its packed weights with other engines. Leave out "
            "--model-share-config; to start sooner, store the model with `blockq quantize`."
        )
    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError(
            "blockq's order of sums depends on the batch, so it cannot keep the promise of "
            "VLLM_BATCH_INVARIANT. Unset it."
        )
    if os.environ.get(_RELOAD_MODE) == "direct":
        raise ValueError(
            f"blockq quantizes weights as they reload, which {_RELOAD_MODE}=direct would skip. "
            "Unset it."
        )
    if engine.weight_transfer_config:
        _require_supported_transfer(engine.weight_transfer_config.backend, is_stored)
    os.environ[_RELOAD_MODE] = "layerwise"  # left to itself, vLLM would choose direct


def _require_supported_device(model: ModelConfig) -> None:
    if current_platform.is_cuda():
        require_supported(torch.cuda.get_device_capability(), model.dtype)
    elif not current_platform.is_cpu():
        raise ValueError(
            f"blockq runs on NVIDIA GPUs and on CPUs, not on {current_platform.device_name}. "
            "Use another quantization method."
        )


def _refuse_offload(config: OffloadConfig) -> None:
    """Refuse offloading, which vLLM plans as it builds the layers, when ours have no memory."""
    flags = {
        "--cpu-offload-gb": config.uva.cpu_offload_gb,
        "--offload-group-size": config.prefetch.offload_group_size,
    }
    for flag, amount in flags.items():
        if amount:
            raise ValueError(
                f"blockq cannot offload weights to the CPU. Leave out {flag}: at 4 bits they take "
                "under a third of the memory. If they still do not fit, raise "
                "--tensor-parallel-size."
            )


def _require_supported_load_format(load_format: str, is_stored: bool) -> None:
    if is_stored and load_format not in _OWN_FORMATS:
        raise ValueError(
            f"blockq reads its checkpoints itself, and not with --load-format {load_format}. "
            "Leave that flag out, and copy a checkpoint in object storage to a folder first."
        )
    if load_format in _RESTORING_LOAD_FORMATS:
        raise ValueError(
            f"blockq packs weights as they load, which --load-format {load_format} would skip. "
            "Serve the original checkpoint without that flag; to start sooner, store it with "
            "`blockq quantize`."
        )


def _require_supported_draft_format(speculation: SpeculativeConfig | None) -> None:
    from vllm_blockq.serve.stored import is_stored

    draft = getattr(speculation, "draft_model_config", None)
    load = getattr(speculation, "draft_load_config", None)
    if draft and load and load.load_format not in _OWN_FORMATS and is_stored(draft):
        raise ValueError(
            f"blockq reads the draft {draft.model} itself, and not with the load format "
            f"{load.load_format}. Remove draft_load_config from --speculative-config."
        )


def _require_supported_transfer(backend: str, is_stored: bool) -> None:
    if is_stored:
        raise ValueError(
            "blockq cannot transfer a trainer's weights into a checkpoint that is already "
            "quantized. Serve the float original with --quantization blockq."
        )
    if backend not in _TRANSFERS_THROUGH_LOADERS:
        raise ValueError(
            f"blockq cannot quantize the weights that the transfer backend {backend} writes. Set "
            f"the backend of --weight-transfer-config to {' or '.join(_TRANSFERS_THROUGH_LOADERS)}."
        )


def lends_embedding_by_width() -> bool:
    """Whether a draft gets its target's embedding only if the two `weight`s are equally wide."""
    return bool(vllm.__version_tuple__[:2] <= (0, 33))


def require_tested_vllm() -> None:
    """Refuse another vLLM: each has new code that reads `weight`, and not all fails on bytes."""
    if OLDEST <= vllm.__version_tuple__[:2] <= NEWEST:
        return
    oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
    mismatch = f"blockq is made for vLLM {oldest} to {newest}, and this is {vllm.__version__}."
    if os.environ.get(_ANY_VERSION) != "1":
        raise ValueError(
            f"{mismatch} Install a vLLM in that range or a newer blockq, or set {_ANY_VERSION}=1 "
            "to test this one yourself."
        )
    logger.warning_once("%s Going on, as %s is set.", mismatch, _ANY_VERSION)


def refuse_contradiction(asked: Recipe, manifest: Manifest) -> None:
    """Refuse an option that does not repeat what made the checkpoint, which it cannot change."""
    for option in sorted(asked.model_fields_set):
        made = Recipe.parse({k: v for k, v in manifest.options.items() if k in Recipe.model_fields})
        setting = "table_bits" if option == "embedding_bits" else option
        if manifest.options and getattr(asked, setting) == getattr(made, setting):
            continue
        recorded = f"with {getattr(made, setting)!r}" if manifest.options else "by other means"
        raise ValueError(
            f"The blockq option {option} = {getattr(asked, option)!r} contradicts the checkpoint, "
            f"which is already quantized {recorded}. Leave the option out, or serve the float "
            "original."
        )
