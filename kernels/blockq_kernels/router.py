"""How a mixture picks each token's experts.

`reference.route` computes it in PyTorch, and `cuda/router.cu` on the GPU.
"""

from dataclasses import dataclass

MOST_EXPERTS = 1024


@dataclass(frozen=True)
class Router:
    """The `top_k` experts by score plus any bias, within the best groups. A tie goes to the first.

    Their weights are their scores without the bias, renormalized or not, times `scale`.
    """

    experts: int
    columns: int
    top_k: int
    softmax: bool  # or else a sigmoid
    renormalizes: bool
    biased: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    rounds_logits: bool = True  # to the activations' type, as a plain linear layer does

    @property
    def has_kernel(self) -> bool:
        group_size, rest = divmod(self.experts, self.groups)
        has_groups = not rest and self.top_groups <= self.groups <= 32 and group_size > 1
        has_routes = self.top_k <= min(32, self.top_groups * group_size)
        return has_groups and has_routes and self.experts <= MOST_EXPERTS and self.columns % 32 == 0
