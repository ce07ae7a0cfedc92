"""Between `CacheSpec` messages and the kernel library's layouts."""

from dataclasses import dataclass

import torch

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum, encode_enum
from mqa_client.wire.tensors import CODES
from mqa_kernels import IndexCache, IndexLayout, InvalidArgument, KVCache, KVLayout
from mqa_kernels.checks import check_choice
from mqa_kernels.formats.kv_layout import default_block_size
from mqa_kernels.indexer.write import KeyScales, check_key_scales
from mqa_server.fields import dtype_name, torch_dtype


@dataclass(frozen=True)
class IndexSpec:
    layout: IndexLayout
    key_scales: KeyScales = "pow2"
    kind = "index"

    def wrap(self, blocks: torch.Tensor) -> IndexCache:
        return IndexCache.from_blocks(self.layout, blocks)

    def message(self) -> pb.CacheSpec:
        index = pb.IndexCacheSpec(
            format=encode_enum("format", pb.IndexFormat, self.layout.format),
            layout=pb.LAYOUT_SHUFFLED if self.layout.shuffled else pb.LAYOUT_PLAIN,
            head_dim=self.layout.head_dim,
            block_size=self.layout.block_size,
            key_scales=encode_enum("key_scales", pb.KeyScales, self.key_scales),
        )
        return pb.CacheSpec(index=index)


@dataclass(frozen=True)
class KVSpec:
    layout: KVLayout
    kind = "kv"

    def wrap(self, blocks: torch.Tensor) -> KVCache:
        return KVCache.from_blocks(self.layout, blocks)

    def message(self) -> pb.CacheSpec:
        kv = pb.KvCacheSpec(
            dtype=CODES[dtype_name(self.layout.dtype)],
            layout=encode_enum("layout", pb.Layout, self.layout.order),
            kv_heads=self.layout.kv_heads,
            head_dim=self.layout.head_dim,
            block_size=self.layout.block_size,
            token_scales=self.layout.token_scales,
        )
        return pb.CacheSpec(kv=kv)


Spec = IndexSpec | KVSpec


def parse_spec(spec: pb.CacheSpec) -> Spec:
    if spec.HasField("index"):
        return _parse_index(spec.index)
    if spec.HasField("kv"):
        return _parse_kv(spec.kv)
    raise InvalidArgument("spec is empty; it must have index or kv")


def is_shuffled(layout: int) -> bool:
    """For an index cache."""
    name = decode_enum("layout", pb.Layout, layout) or "plain"
    check_choice("the layout of an index cache", name, ("plain", "shuffled"))
    return name == "shuffled"


def _parse_index(spec: pb.IndexCacheSpec) -> IndexSpec:
    layout = IndexLayout(
        format=decode_enum("format", pb.IndexFormat, spec.format) or "fp8_e4m3fn",
        head_dim=spec.head_dim,
        block_size=spec.block_size if spec.HasField("block_size") else IndexLayout.block_size,
        shuffled=is_shuffled(spec.layout),
    )
    key_scales: KeyScales = decode_enum("key_scales", pb.KeyScales, spec.key_scales) or "pow2"
    check_key_scales(layout, key_scales)
    return IndexSpec(layout, key_scales)


def _parse_kv(spec: pb.KvCacheSpec) -> KVSpec:
    decode_enum("dtype", pb.Dtype, spec.dtype)
    dtype = torch_dtype(spec.dtype or pb.DTYPE_BFLOAT16)
    layout = KVLayout(
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        block_size=spec.block_size if spec.HasField("block_size") else default_block_size(dtype),
        dtype=dtype,
        order=decode_enum("layout", pb.Layout, spec.layout) or "plain",
        token_scales=spec.token_scales,
    )
    return KVSpec(layout)
