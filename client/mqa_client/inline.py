"""Caches that travel with their calls, from tensors in the shapes that AITER and DeepGEMM use."""

import math
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from mqa_client.blocks import check_label, label_of
from mqa_client.calling import Connection, typed_errors
from mqa_client.calls.common import check_flavour, dtype_name
from mqa_client.errors import InvalidArgument
from mqa_client.messages import build, parse
from mqa_client.results import IndexCacheSpec, IndexFormat, IndexLayout, KVCacheSpec, KVLayout
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import CODES, Array, TensorLike, as_array

Index = TypeVar("Index")
KV = TypeVar("KV")


class InlineCaches(Generic[Index, KV]):
    """The clients' methods that make no call. The tensors are copied when the object is made."""

    _connection: Connection
    _inline_index: Callable[[Connection, pb.CacheSource], Index]
    _inline_kv: Callable[[Connection, pb.CacheSource], KV]

    @typed_errors()
    def inline_index_cache(
        self,
        blocks: TensorLike,
        *,
        format: IndexFormat = "fp8_e4m3fn",
        layout: IndexLayout = "plain",
    ) -> Index:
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
        check_flavour(data, format)
        head_dim = (data.shape[3] - 4) * (2 if format == "mxfp4" else 1)
        index = build(
            pb.IndexCacheSpec,
            format=format,
            layout=layout,
            head_dim=head_dim,
            block_size=data.shape[1],
        )
        check_label("blocks", blocks, parse(IndexCacheSpec, index))
        return self._inline_index(self._connection, _packed(pb.CacheSpec(index=index), [data]))

    @typed_errors()
    def inline_keys(self, keys: TensorLike, key_scales: TensorLike) -> Index:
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
        return self._inline_index(self._connection, pb.CacheSource(contiguous=contiguous))

    @typed_errors()
    def inline_kv_cache(
        self,
        k_cache: TensorLike,
        v_cache: TensorLike,
        *,
        k_scales: TensorLike | None = None,
        v_scales: TensorLike | None = None,
    ) -> KV:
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
        kv = build(
            pb.KvCacheSpec,
            layout=layout,
            kv_heads=kv_heads,
            head_dim=head_dim,
            block_size=block_size,
            token_scales=len(parts) > 2,
        )
        kv.dtype = CODES[keys.dtype.name]
        for name, given in (("k_cache", k_cache), ("v_cache", v_cache)):
            check_label(name, given, parse(KVCacheSpec, kv))
        return self._inline_kv(self._connection, _packed(pb.CacheSpec(kv=kv), parts))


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


def _packed(spec: pb.CacheSpec, parts: list[Array]) -> pb.CacheSource:
    rows = [part.ravel().view(np.uint8).reshape(len(part), part[:1].nbytes) for part in parts]
    return pb.CacheSource(inline=build(pb.InlineCache, spec=spec, blocks=np.hstack(rows)))
