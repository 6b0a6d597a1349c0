"""QK-norm, RoPE and the cache write in one launch of `cuda/rope.cu`, on SM90."""

from functools import cache

import torch
from torch import Tensor

from blockq_kernels.format import ceil_div
from blockq_kernels.ops import launch
from blockq_kernels.rope import Angles, PagedCache, Rope
from blockq_kernels.runtime import jit

_THREADS = 128


def rope_variant(
    heads: Rope, dtype: torch.dtype, fp8_queries: bool = False, fp8_cache: bool = False
) -> jit.Variant:
    return launch.variant(
        "rope",
        _THREADS,
        kActivationType=launch.type_constant(dtype),
        kQueryHeads=heads.query_heads,
        kKvHeads=heads.kv_heads,
        kHeadSize=heads.head_size,
        kHeadThreads=_head_threads(heads),
        kRotated=heads.rotated,
        kInterleaved=heads.interleaved,
        kAnglePerColumn=heads.angle_per_column,
        kNormed=heads.epsilon is not None,
        kEpsilonBits=jit.float_bits(heads.epsilon or 0),
        kFp8Queries=fp8_queries,
        kFp8Cache=fp8_cache,
    )


def _head_threads(heads: Rope) -> int:
    return 1 << (heads.head_size // 8 - 1).bit_length()


@cache
def rope_kernel(
    heads: Rope, dtype: torch.dtype, index: int, fp8_queries: bool, fp8_cache: bool
) -> jit.Kernel:
    variant = rope_variant(heads, dtype, fp8_queries, fp8_cache)
    return launch.load_kernels([variant], dtype, index)[0]


def rope(
    heads: Rope,
    qkv: Tensor,
    angles: Angles,
    cache: PagedCache,
    norm_weights: tuple[Tensor, Tensor] | None = None,
    query_scale: Tensor | None = None,
) -> Tensor:
    """Write the keys and values of `qkv` to the cache, and return its queries as [token, head, :].

    With a `query_scale` they are FP8. Positions and slots are int64, and scales float32.
    """
    fp8 = query_scale is not None, cache.key_scale is not None
    kernel = rope_kernel(heads, qkv.dtype, qkv.get_device(), *fp8)
    tokens, dtype = qkv.numel() // qkv.shape[-1], torch.float8_e4m3fn if fp8[0] else qkv.dtype
    queries = qkv.new_empty(tokens, heads.query_heads, heads.head_size, dtype=dtype)
    pages, slots = cache.pages, cache.slots
    paging: tuple[Tensor | int, ...] = (0,) * 7
    if slots is not None:
        paging = (slots, len(slots), pages, pages.shape[2], *pages.stride()[:3])
    if tokens:
        kernel.launch(
            ceil_div(tokens * sum(heads.heads) * _head_threads(heads), _THREADS),
            *(launch.in_aligned_rows(qkv), tokens, angles.positions, angles.cosines, angles.sines),
            *(norm_weights or (None, None)),
            *(queries, query_scale, *paging, cache.key_scale, cache.value_scale),
        )
    return queries
