"""Calls of the public API, each described by the shape that decides what it compiles."""

from dataclasses import dataclass
from typing import ClassVar

import torch

import mqa_kernels as mqa
from mqa_kernels.formats.floats import E2M1, E4M3FN, E4M3FNUZ
from mqa_kernels.formats.kv_layout import default_block_size
from mqa_kernels.indexer.settings import indexer_settings

ROWS = mqa.Rows.decode([[0]], [1])
"""Any batch compiles every kernel that some other batch could need."""


def _element(name):
    """Native FP8 is the device's own flavour, or e4m3fn if it has none; foreign is the other."""
    native = mqa.Device.of("cpu").native_fp8 or E4M3FN
    return {"fp8": native, "foreign": E4M3FN if native == E4M3FNUZ else E4M3FNUZ, "fp4": E2M1}[name]


def _pool(layout, huge):
    """Past 2 GiB, AMD's compiler addresses memory differently. Untouched, the pages are free."""
    blocks = 2**31 // layout.block_bytes + 2 if huge else 2
    return torch.empty((blocks, layout.block_bytes), dtype=torch.uint8)


@dataclass(frozen=True)
class _IndexCall:
    element: str
    block_size: int = 64
    shuffled: bool = False
    huge: bool = False
    head_dim: int = 128

    def cache(self):
        layout = mqa.IndexLayout(
            format=_element(self.element).name, head_dim=self.head_dim, block_size=self.block_size, shuffled=self.shuffled
        )
        return mqa.IndexCache.from_blocks(layout, _pool(layout, self.huge))


@dataclass(frozen=True)
class Logits(_IndexCall):
    heads: int = 64
    backend: str = "triton"
    launches: ClassVar = ("narrow", "wide")

    @property
    def operand(self):
        return "f16" if self.element == "foreign" else self.element

    @property
    def load_bytes(self):
        # A block of one key takes 132 bytes, so its keys are aligned to no more than 4.
        return 4 if self.block_size == 1 else 16

    def __call__(self):
        cache = self.cache()
        layout, weights = cache.layout, torch.empty(1, self.heads)
        q = torch.empty(1, self.heads, layout.key_bytes, dtype=layout.element.dtype)
        scales = torch.empty(1, self.heads, layout.scales_per_key, dtype=layout.scale_dtype)
        plan = mqa.plan_logits(cache, ROWS, heads=self.heads, backend=self.backend)
        mqa.mqa_logits(q, weights, cache, plan, q_scales=scales.squeeze(2))


@dataclass(frozen=True)
class IndexWrite(_IndexCall):
    launches: ClassVar = ("keys", "queries")

    def __call__(self):
        cache, keys = self.cache(), torch.empty(1, 128, dtype=torch.bfloat16)
        mqa.write_index_keys(cache, keys, [0])
        mqa.quantize_queries(keys[None], cache.layout)


class TopK:
    @property
    def launches(self):
        has_short = indexer_settings(mqa.Device.of("cpu")).top_k.short
        return ("long", "short") if has_short else ("any",)

    def __call__(self):
        mqa.top_k(torch.empty(1, 4096), [0], [4096], k=2048)


@dataclass(frozen=True)
class _KVCall:
    head_dim: int
    element: str = "bf16"
    order: str = "shuffled"
    block_size: int | None = None
    token_scales: bool = False
    huge: bool = False

    def cache(self):
        halves = {"bf16": torch.bfloat16, "f16": torch.float16}
        dtype = halves.get(self.element) or _element(self.element).dtype
        layout = mqa.KVLayout(
            kv_heads=8,
            head_dim=self.head_dim,
            block_size=self.block_size or default_block_size(dtype),
            dtype=dtype,
            order=self.order,
            token_scales=self.token_scales,
        )
        return mqa.KVCache.from_blocks(layout, _pool(layout, self.huge))


@dataclass(frozen=True)
class Attend(_KVCall):
    heads: int = 64
    kernel: str = "unified"
    sinks: bool = False
    softcap_and_alibi: bool = False
    backend: str = "triton"
    launches: ClassVar = ("narrow", "wide", "merge")
    load_bytes: ClassVar = 16

    @property
    def operand(self):
        return "bf16" if self.element == "bf16" else "f16"

    def __call__(self):
        cache, per_head = self.cache(), torch.empty(self.heads)
        scoring = mqa.Scoring(
            sinks=per_head if self.sinks else None,
            softcap=30.0 if self.softcap_and_alibi else 0.0,
            alibi_slopes=per_head if self.softcap_and_alibi else None,
        )
        plan = mqa.plan_attention(
            cache, ROWS, heads=self.heads, kernel=self.kernel, backend=self.backend
        )
        q = torch.empty(1, self.heads, self.head_dim, dtype=torch.bfloat16)
        mqa.attend(q, cache, plan, scoring)


@dataclass(frozen=True)
class KVWrite(_KVCall):
    launches: ClassVar = ("keys and values",)

    def __call__(self):
        vectors = torch.empty(1, 8, self.head_dim, dtype=torch.bfloat16)
        mqa.write_kv(self.cache(), vectors, vectors, [0])
