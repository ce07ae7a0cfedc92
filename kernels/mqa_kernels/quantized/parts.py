"""The tensors that make up a quantised token, and where each lies in a block."""

from collections.abc import Callable
from functools import partial, singledispatch
from typing import Any, NamedTuple

import torch

from mqa_kernels.formats import index_layout, kv_layout
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.formats.latent_layout import LatentLayout


class Part(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    """Of one token."""
    target: str
    """The tensor of the cache that stores it."""
    offset: Callable[[Any, Any], Any]
    """From a token's position and the number of one of its elements, to a place in a block's row
    of that tensor. In every layout, this is the sum of a term for each."""


@singledispatch
def parts_for(layout: object) -> dict[str, Part]:
    """By the names that a write gives them. A cache of unquantised floats has none."""
    return {}


@parts_for.register
def _index_parts(layout: IndexLayout) -> dict[str, Part]:
    maps = index_layout.value_offset, index_layout.scale_offset
    key_at, scale_at = (partial(index_map, layout) for index_map in maps)
    scales = (layout.scales_per_key,) if layout.fp4 else ()
    return {
        "keys": Part(layout.element.dtype, (layout.key_bytes,), "values", key_at),
        "key_scales": Part(layout.scale_dtype, scales, "scales", scale_at),
    }


@parts_for.register
def _kv_parts(layout: KVLayout) -> dict[str, Part]:
    def vectors(name: str, index_map: Callable[..., Any], size: int) -> Part:
        def offset(token: Any, element: Any) -> Any:
            return index_map(layout, element // size, token, element % size)

        return Part(layout.dtype, (layout.kv_heads, size), name, offset)

    def scale_at(token: Any, head: Any) -> Any:
        return kv_layout.scale_offset(layout, head, token)

    if not layout.fp8:
        return {}
    scales = ("key_scales", "value_scales") if layout.token_scales else ()
    return {
        "keys": vectors("keys", kv_layout.key_offset, layout.head_dim),
        "values": vectors("values", kv_layout.value_offset, layout.value_dim),
        **{name: Part(torch.float32, (layout.kv_heads,), name, scale_at) for name in scales},
    }


@parts_for.register
def _latent_parts(layout: LatentLayout) -> dict[str, Part]:
    """A token with scales of its own mixes several dtypes, so it comes as bytes."""

    def end_to_end(dtype: torch.dtype, size: int, target: str) -> Part:
        return Part(dtype, (size,), target, lambda token, element: token * size + element)

    if not layout.fp8:
        return {}
    token = layout.token
    parts = {
        "keys": end_to_end(torch.uint8 if token.group else token.dtype, token.data_bytes, "data")
    }
    if layout.scale_bytes:
        parts["key_scales"] = end_to_end(torch.uint8, token.scale_bytes, "scales")
    return parts
