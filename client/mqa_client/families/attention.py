"""KV caches: how they are made, and which calls they have."""

from collections.abc import Iterable

import numpy as np

from mqa_client.blocks import check_label
from mqa_client.calling import Call, Connected, awaitable, blocking
from mqa_client.calls import attention, server
from mqa_client.calls.blocks import AsyncCache, Cache
from mqa_client.errors import InvalidArgument
from mqa_client.handles import Family, Inline, Step, inline_method, returning, step_method
from mqa_client.messages import dtype_name, inline_source, parse
from mqa_client.overlap import BlockingStep
from mqa_client.results import CacheInfo, CallShape, KVCacheSpec, KVLayout
from mqa_client.steps import awaitable_in_step, blocking_in_step
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import Array, TensorLike, as_array

FAMILY = Family(KVCacheSpec, dtype_field="dtype", converts_layouts=False)
_DTYPES = ("bfloat16", "float16", "fp8_e4m3fn", "fp8_e4m3fnuz")


def create_kv_cache(
    client: Connected,
    name: str,
    *,
    layers: int,
    num_blocks: int,
    kv_heads: int,
    head_dim: int,
    block_size: int | None = None,
    dtype: object = "bfloat16",
    layout: KVLayout = "plain",
    token_scales: bool = False,
    k_descale: TensorLike | None = None,
    v_descale: TensorLike | None = None,
    warm: Iterable[CallShape] = (),
    exist_ok: bool = False,
    idle_seconds: float | None = None,
    timeout: float | None = None,
) -> Call[CacheInfo]:
    """Allocates a cache for attention, with `num_blocks` zeroed blocks in each layer.

    Args:
        block_size: the default is 64, or 128 in FP8.
        dtype: "bfloat16", "float16", "fp8_e4m3fn" or "fp8_e4m3fnuz", or a dtype that is one.
        token_scales: give every FP8 key and value a scale of its own.
        k_descale, v_descale: for FP8, a number or one for each layer. The cache remembers them.
        exist_ok: if a cache has this name and matches, return it with its contents.
        idle_seconds: the server frees the cache once no call has used it for this long.
    """
    if dtype_name(dtype) not in _DTYPES:
        raise InvalidArgument(f"dtype is {dtype!r}; it must be one of {', '.join(_DTYPES)}")
    spec = FAMILY.message(
        dtype=dtype_name(dtype),
        layout=layout,
        kv_heads=kv_heads,
        head_dim=head_dim,
        block_size=block_size,
        token_scales=token_scales,
    )
    descales = {"k_descale": k_descale, "v_descale": v_descale}
    return server.create_cache(
        FAMILY, name, spec, layers, num_blocks, warm, exist_ok, idle_seconds, timeout, descales
    )


def kv_cache(client: Connected, name: str, *, timeout: float | None = None) -> Call[CacheInfo]:
    """The KV cache that has this name now."""
    return server.get_cache(FAMILY, name, timeout)


def inline_kv_cache(
    self: Connected,
    k_cache: TensorLike,
    v_cache: TensorLike,
    *,
    k_scales: TensorLike | None = None,
    v_scales: TensorLike | None = None,
) -> pb.CacheSource:
    """A KV cache whose layout follows from its shapes, with x elements to 16 bytes.

    plain keys and values  [blocks, block_size, kv_heads, head_dim]
    shuffled keys          [blocks, kv_heads, head_dim / x, block_size, x]
    shuffled values        [blocks, kv_heads, block_size / x, head_dim, x]
    or 4-D values          [blocks, kv_heads, head_dim, block_size]
    scales, in float32     [blocks, kv_heads, block_size]
    """
    keys, values = as_array("k_cache", k_cache), as_array("v_cache", v_cache)
    layout, blocks, kv_heads, head_dim, block_size = _kv_geometry(keys, values)
    parts = [keys, values]
    if k_scales is not None or v_scales is not None:
        for name, given in (("k_scales", k_scales), ("v_scales", v_scales)):
            scales, shape = as_array(name, given), (blocks, kv_heads, block_size)
            if scales.dtype != np.float32 or scales.shape not in (shape, (*shape, 1)):
                raise InvalidArgument(
                    f"{name} is {scales.dtype} {list(scales.shape)}; "
                    f"it must be float32 {list(shape)}"
                )
            parts.append(scales)
    spec = FAMILY.message(
        dtype=dtype_name(keys.dtype),
        layout=layout,
        kv_heads=kv_heads,
        head_dim=head_dim,
        block_size=block_size,
        token_scales=len(parts) > 2,
    )
    for name, given in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_label(name, given, parse(KVCacheSpec, spec.kv))
    return inline_source(spec, parts)


def _kv_geometry(keys: Array, values: Array) -> tuple[KVLayout, int, int, int, int]:
    """The layout, blocks, KV heads, head size and block size."""
    x = 16 // keys.itemsize
    if keys.dtype == values.dtype:
        match keys.shape:
            case (blocks, size, heads, dim) if values.shape == keys.shape:
                return "plain", blocks, heads, dim, size
            case (blocks, heads, strips, size, pack) if pack == x:
                if values.shape == (blocks, heads, size // x, strips * x, x):
                    return "shuffled", blocks, heads, strips * x, size
                if values.shape == (blocks, heads, strips * x, size):
                    return "shuffled_keys", blocks, heads, strips * x, size
    raise InvalidArgument(
        f"k_cache is {keys.dtype} {list(keys.shape)} and v_cache {values.dtype} "
        f"{list(values.shape)}; they must have one dtype, and the shapes of one layout"
    )


class KVStep(BlockingStep):
    attend = blocking_in_step(attention.attend)


class KVCache(Cache):
    _family = FAMILY
    step = step_method(KVStep)
    write = blocking(attention.write)
    attend = blocking(attention.attend)


class InlineKVCache(Inline):
    attend = blocking(attention.attend)


class Methods:
    create_kv_cache = blocking(returning(KVCache, create_kv_cache))
    kv_cache = blocking(returning(KVCache, kv_cache))
    inline_kv_cache = inline_method(InlineKVCache, inline_kv_cache)


class AsyncKVStep(Step):
    attend = awaitable_in_step(attention.attend)


class AsyncKVCache(AsyncCache):
    _family = FAMILY
    step = step_method(AsyncKVStep)
    write = awaitable(attention.write)
    attend = awaitable(attention.attend)


class AsyncInlineKVCache(Inline):
    attend = awaitable(attention.attend)


class AsyncMethods:
    create_kv_cache = awaitable(returning(AsyncKVCache, create_kv_cache))
    kv_cache = awaitable(returning(AsyncKVCache, kv_cache))
    inline_kv_cache = inline_method(AsyncInlineKVCache, inline_kv_cache)
