"""Which lanes hold what in the Gluon kernels of latent attention."""

from dataclasses import dataclass
from functools import cache

from triton.experimental.gluon import language as gl

from mqa_kernels.device_code.architectures import (
    Architecture,
    Layout,
    architecture,
    constants,
    operands,
)
from mqa_kernels.latent.settings import LatentTile

QUERIES_PER_WARP = 16


@dataclass(frozen=True)
class LatentLayouts:
    arch: Architecture
    loaded: Layout
    """Of a strip's words `[tile, 16 or 32]`. Neighbouring lanes load 64 bytes of one key."""
    shared: Layout
    product: Layout
    """Of the scores `[queries, tile]`, and of a strip of the output."""
    queries: Layout
    keys: Layout
    weights: Layout
    values: Layout


@cache
def latent_layouts(name: str, settings: LatentTile) -> LatentLayouts:
    """Warps that the queries leave over share out the keys, and then the output's columns."""
    arch, warps = architecture(name), settings.num_warps
    loaders = settings.loader_warps or warps
    words = max(1, min(4, settings.tile * 16 // (loaders * arch.lanes)))
    lanes = 16 // words
    loaded = gl.BlockedLayout([1, words], [arch.lanes // lanes, lanes], [loaders, 1], [1, 0])
    query_warps = settings.queries // QUERIES_PER_WARP
    product = arch.product((query_warps, warps // query_warps), arch.halves.depth)
    # An AMD lane reads 16 bytes of a key at once. NVIDIA's have an instruction for operands.
    first = operands(product, arch.halves.taken if name == "sm_90" else 8)
    shared = gl.SwizzledSharedLayout(vec=8, per_phase=1, max_phase=8, order=[1, 0])
    second = operands(product, arch.halves.taken)
    return LatentLayouts(*constants(arch, loaded, shared, product, *first, *second))
