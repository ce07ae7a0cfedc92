"""Which lanes hold what in the Gluon attention kernel."""

from dataclasses import dataclass
from functools import cache

from triton.experimental.gluon import language as gl

from mqa_kernels.attention.settings import TileSettings
from mqa_kernels.device_code.architectures import (
    Architecture,
    Layout,
    Order,
    architecture,
    constants,
    operands,
)
from mqa_kernels.formats.kv_layout import KVLayout

QUERIES_PER_WARP = 16


@dataclass(frozen=True)
class AttentionLayouts:
    arch: Architecture
    product: Layout
    """Of the scores `[queries, tile]` and of the output `[queries, head_dim]`."""
    left: Layout
    right: Layout
    """The operands of both products."""
    dims: Order
    tokens: Order
    loaded_queries: Layout
    key_words: Layout
    value_words: Layout
    """`[words of tokens, head_dim]`, or if the cache is plain `[tokens, words of dims]`."""


@cache
def attention_layouts(name: str, layout: KVLayout, settings: TileSettings) -> AttentionLayouts:
    """Warps that the queries leave over share out the keys, and then the output's columns."""
    arch, query_warps = architecture(name), settings.queries // QUERIES_PER_WARP
    product = arch.product((query_warps, settings.num_warps // query_warps), arch.halves.depth)
    dims, tokens = (
        arch.order(arch.halves, depth, layout.dtype.itemsize)
        for depth in (layout.head_dim, settings.tile)
    )
    key_words, value_words = (operands(product, order.words)[1] for order in (dims, tokens))
    if layout.order == "plain":
        lanes = layout.head_dim // dims.loaded
        value_words = gl.BlockedLayout(
            [1, dims.words], [arch.lanes // lanes, lanes], [settings.num_warps, 1], [1, 0]
        )
    left, right = operands(product, arch.halves.taken)
    queries = operands(product, dims.loaded)[0]
    return AttentionLayouts(
        *constants(arch, product, left, right, dims, tokens, queries, key_words, value_words)
    )
