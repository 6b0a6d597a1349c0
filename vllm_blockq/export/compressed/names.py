"""The names that a module may have when vLLM or transformers looks it up in the config."""

import re

from vllm_blockq.export.contents import Contents
from vllm_blockq.modules import EXPERT, STACKS

# By model type: vLLM asks for these layers by another name than the one that it loads them by.
_ASKED_AS = {
    **dict.fromkeys(("falcon_h1", "granitemoehybrid", "zamba2"), (".mamba.", ".mixer.")),
    "minimax_m2": (".block_sparse_moe.", ".mlp."),
}


def names_of(module: str, contents: Contents) -> set[str]:
    names = {module}
    place = contents.places.get(module) or contents.places.get(f"{module}.weight")
    if place and not EXPERT.fullmatch(module):
        layer, _, leaf = place.parameter.rpartition(".")
        if leaf in STACKS:
            # vLLM asks for the first expert's projections. It renames a name's start as a family
            # needs, but gpt-oss's end too, and leaves a pattern alone.
            experts = module.rpartition(".")[0].removesuffix(".experts") + ".experts"
            names.update(f"{experts}.0.{projection}" for projection in STACKS[leaf])
            names.add(rf"re:{re.escape(experts)}\.")
        elif leaf == "weight":  # a checkpoint may lack the base model's prefix
            names.add(layer)
    if renaming := _ASKED_AS.get(contents.model.config.model_type):
        names |= {name.replace(*renaming) for name in names}
    return names
