"""Index caches: how they are made, and which calls they have."""

import math
from collections.abc import Iterable

from mqa_client.blocks import check_dtype, check_label, label_of
from mqa_client.calling import Call, Connected, awaitable, blocking
from mqa_client.calls import indexer, server
from mqa_client.calls.blocks import AsyncCache, Cache
from mqa_client.errors import InvalidArgument
from mqa_client.handles import Family, Inline, Step, inline_method, returning, step_method
from mqa_client.messages import build, dtype_name, inline_source, parse
from mqa_client.overlap import BlockingStep
from mqa_client.results import (
    CacheInfo,
    CallShape,
    IndexCacheSpec,
    IndexFormat,
    IndexLayout,
    KeyScales,
)
from mqa_client.steps import awaitable_in_step, blocking_in_step
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import TensorLike, as_array

FAMILY = Family(IndexCacheSpec, dtype_field="format", converts_layouts=True)


def create_index_cache(
    client: Connected,
    name: str,
    *,
    layers: int,
    num_blocks: int,
    block_size: int = 64,
    head_dim: int = 128,
    format: IndexFormat = "fp8_e4m3fn",
    layout: IndexLayout = "plain",
    key_scales: KeyScales = "pow2",
    warm: Iterable[CallShape] = (),
    exist_ok: bool = False,
    idle_seconds: float | None = None,
    timeout: float | None = None,
) -> Call[CacheInfo]:
    """Allocates a key cache for the indexer, with `num_blocks` zeroed blocks in each layer.

    Args:
        exist_ok: if a cache has this name and matches, return it with its contents.
        idle_seconds: the server frees the cache once no call has used it for this long.
    """
    spec = FAMILY.message(
        format=format,
        layout=layout,
        head_dim=head_dim,
        block_size=block_size,
        key_scales=key_scales,
    )
    return server.create_cache(
        FAMILY, name, spec, layers, num_blocks, warm, exist_ok, idle_seconds, timeout
    )


def index_cache(client: Connected, name: str, *, timeout: float | None = None) -> Call[CacheInfo]:
    """The index cache that has this name now."""
    return server.get_cache(FAMILY, name, timeout)


def inline_index_cache(
    self: Connected,
    blocks: TensorLike,
    *,
    format: IndexFormat = "fp8_e4m3fn",
    layout: IndexLayout = "plain",
) -> pb.CacheSource:
    """An index cache of packed bytes `[num_blocks, block_size, 1, key bytes + 4]`.

    An export's own format and layout take the place of the defaults.
    """
    if (label := label_of("blocks", blocks)) and isinstance(label.spec, IndexCacheSpec):
        format = label.spec.format if format == "fp8_e4m3fn" else format
        layout = label.spec.layout if layout == "plain" else layout
    data = as_array("blocks", blocks)
    if data.ndim != 4 or data.itemsize != 1:
        raise InvalidArgument(
            f"blocks is {data.dtype} {list(data.shape)}; "
            "it must be bytes [num_blocks, block_size, 1, key bytes + 4]"
        )
    check_dtype(data, format)
    head_dim = (data.shape[3] - 4) * (2 if format == "mxfp4" else 1)
    spec = FAMILY.message(format=format, layout=layout, head_dim=head_dim, block_size=data.shape[1])
    check_label("blocks", blocks, parse(IndexCacheSpec, spec.index))
    return inline_source(spec, [data])


def inline_keys(self: Connected, keys: TensorLike, key_scales: TensorLike) -> pb.CacheSource:
    """Quantised keys laid end to end, for calls with `row_starts` and `row_ends`.

    FP8 keys `[n, head_dim]` have float32 scales `[n]`. FP4 keys, uint8 `[n, head_dim / 2]`,
    have uint8 scales `[n, 4]`.
    """
    contiguous = build(pb.ContiguousKeys, keys=keys, key_scales=key_scales)
    if label := label_of("keys", keys):
        data = as_array("keys", keys)
        stored, size = dtype_name(data.dtype), math.prod(data.shape[1:])
        wanted = IndexCacheSpec(
            format="mxfp4" if stored == "uint8" else stored,  # type: ignore[arg-type]
            layout="plain",
            head_dim=size * 2 if stored == "uint8" else size,
            block_size=label.spec.block_size,
            key_scales="pow2",
        )
        check_label("keys", keys, wanted)
        check_label("key_scales", key_scales, wanted)
    return pb.CacheSource(contiguous=contiguous)


class IndexStep(BlockingStep):
    logits = blocking_in_step(indexer.logits)
    select = blocking_in_step(indexer.select)


class IndexCache(Cache):
    _family = FAMILY
    step = step_method(IndexStep)
    write = blocking(indexer.write)
    logits = blocking(indexer.logits)
    select = blocking(indexer.select)


class InlineIndexCache(Inline):
    logits = blocking(indexer.logits)
    select = blocking(indexer.select)


class Methods:
    create_index_cache = blocking(returning(IndexCache, create_index_cache))
    index_cache = blocking(returning(IndexCache, index_cache))
    inline_index_cache = inline_method(InlineIndexCache, inline_index_cache)
    inline_keys = inline_method(InlineIndexCache, inline_keys)


class AsyncIndexStep(Step):
    logits = awaitable_in_step(indexer.logits)
    select = awaitable_in_step(indexer.select)


class AsyncIndexCache(AsyncCache):
    _family = FAMILY
    step = step_method(AsyncIndexStep)
    write = awaitable(indexer.write)
    logits = awaitable(indexer.logits)
    select = awaitable(indexer.select)


class AsyncInlineIndexCache(Inline):
    logits = awaitable(indexer.logits)
    select = awaitable(indexer.select)


class AsyncMethods:
    create_index_cache = awaitable(returning(AsyncIndexCache, create_index_cache))
    index_cache = awaitable(returning(AsyncIndexCache, index_cache))
    inline_index_cache = inline_method(AsyncInlineIndexCache, inline_index_cache)
    inline_keys = inline_method(AsyncInlineIndexCache, inline_keys)
