"""What each module of a model is for, by its name in a checkpoint. No other file lists names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

HEAD = "lm_head"  # what patterns call a tied head, which is not stored
EMBEDDING = "model.embed_tokens"  # and an embedding, where nothing tells its name

_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|(word_|tok_)?embeddings)$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output_layer)$|^output$")
_ROUTER = r"(gate(\.wg)?|\w+_experts?_gate|(\w+_)?router(\.\w+)?)$"
_TOWER = (
    r"(vit(_\w+)?|[av]pm|mlp1|mlp_AR|resampler|connector|qformer"
    r"|\w*(vision|visual|audio|whisper|image|projector)\w*)(\.|$)"
)
_POOLING_HEAD = r"(score|(pre_)?classifier|classification_head|pooler|qa_outputs|v_head)(\.|$)"
_SENSITIVE = re.compile(rf"(^|\.)({_ROUTER}|{_TOWER}|{_POOLING_HEAD})")

EXPERT = re.compile(r"(?P<layer>.+\.experts)\.(?P<number>\d+)\.(?P<projection>\w+)")
# Other names for an expert's projections.
PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "output_linear": "down_proj"}

# Siblings that vLLM's models run as one layer, from their `packed_modules_mapping`.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FUSED = (
    *FUSED.values(),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST_OF_FUSED = {part: parts[0] for parts in _FUSED for part in parts}
# The projections that each of transformers' stacks of experts holds.
STACKS = {
    "gate_up_proj": FUSED["gate_up_proj"],
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}

_DRAFT = re.compile(r"(^|\.)mtp(_\w+)?\.")
_LAYER = re.compile(r"(^|\.)layers\.(?P<number>\d{1,9})\.")
_DRAFT_COUNTS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
)

GPT_OSS = "gpt_oss"  # the one family whose experts may have biases and alternating rows
LANGUAGE_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")


class Role(Enum):
    LINEAR = auto()
    EMBEDDING = auto()
    HEAD = auto()
    EXPERT_UP = auto()  # gate and up projections
    EXPERT_DOWN = auto()


TABLES = (Role.EMBEDDING, Role.HEAD)


@dataclass(frozen=True)
class Module:
    """A matrix, or a stack of one projection of many experts, as a host describes it to `plan`."""

    name: str  # in the checkpoint, and so in patterns
    role: Role
    layer: str = ""  # what it is part of: a fused layer, or a layer of experts

    @property
    def group(self) -> str:
        """Name the modules that run as one layer. Without a `layer`, siblings' names tell."""
        parent, dot, leaf = self.name.rpartition(".")
        return self.layer or parent + dot + _FIRST_OF_FUSED.get(leaf, leaf)


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module))


def is_token_table(parameter: str) -> bool:
    """Tell the embedding, or one more table that its tokens index."""
    return "embed_tokens" in parameter


def is_draft(tensor: str, text_config: Any) -> bool:
    """Tell a tensor of an MTP draft, which has a name of its own or follows the last layer."""
    if _DRAFT.search(tensor):
        return True
    counts = (getattr(text_config, key, None) for key in _DRAFT_COUNTS)
    count = max((each for each in counts if isinstance(each, int)), default=0)
    first, layer = getattr(text_config, "num_hidden_layers", None), _LAYER.search(tensor)
    return bool(first and layer and first <= int(layer["number"]) < first + count)


def is_head(module: str) -> bool:
    return bool(_HEAD.search(module))


def is_pooling_head(module: str) -> bool:
    return bool(re.search(rf"(^|\.){_POOLING_HEAD}", module))


def is_down_projection(module: str) -> bool:
    leaf = module.rpartition(".")[2]
    return PROJECTIONS.get(leaf, leaf) == "down_proj"


def projections_in(module: str) -> int:
    """Count the projections that a part of a fused layer holds, each of which vLLM shards apart."""
    return 3 if module.rpartition(".")[2] == "in_proj_qkv" else 1


def stays_float(module: str) -> bool:
    """Tell routers, towers and the heads of pooling models.

    All are small and sensitive: a router's rounding error changes which experts run, and a pooling
    head's few rows are the whole answer.
    """
    return bool(_SENSITIVE.search(module))


def config_ties(config: Mapping[str, Any]) -> bool:
    """Tell whether a model's config, or its language model's, makes the embedding the head.

    This is the one tie rule. It takes config.json or a config's `to_dict()`, and a flag that is
    left out has the default of the family's config class.
    """
    if (flag := config.get("tie_word_embeddings")) is None:
        from transformers import CONFIG_MAPPING  # which takes seconds to import

        family = str(config.get("model_type"))
        flag = family in CONFIG_MAPPING and getattr(
            CONFIG_MAPPING[family], "tie_word_embeddings", False
        )
    inner = (config.get(key) for key in LANGUAGE_CONFIGS)
    return bool(flag) or any(config_ties(each) for each in inner if isinstance(each, Mapping))


def head_beside(embedding: str, stored: Collection[str]) -> str | None:
    """Find the stored head of an embedding's own model, as a wrapper may hold several models."""
    heads = (module for module in stored if is_head(module) and module != embedding)
    return next((head for head in heads if embedding.startswith(head.rpartition(".")[0])), None)


def tied_table(stored: Collection[str]) -> str | None:
    """Find the embedding that is the head, among a tied model's modules. A stored head wins."""
    embedding = min(filter(is_embedding, stored), key=len, default=None)  # a draft's lies deeper
    return None if embedding is None or head_beside(embedding, stored) else embedding
