"""Calls of the public API, each described by the shape that decides what it compiles."""

from dataclasses import dataclass, fields
from unittest import mock

import torch

import mqa_kernels as mqa
from mqa_kernels.aiter.logits import score
from mqa_kernels.backends import backends_for
from mqa_kernels.formats.floats import E2M1, E4M3FN, E4M3FNUZ, SmallFloat
from mqa_kernels.formats.kv_layout import default_block_size
from mqa_kernels.indexer import backends
from mqa_kernels.planning.batch import Batch
from mqa_kernels.quantized.parts import parts_for
from mqa_kernels.quantized.write import write_quantized
from mqa_kernels.staging import copies

ROWS = mqa.Rows.decode([[0]], [1])
"""Any batch compiles every kernel that some other batch could need."""


def _element(name: str) -> SmallFloat:
    """Native FP8 is the device's own flavour, or e4m3fn if it has none; foreign is the other."""
    native = mqa.Device.of("cpu").native_fp8 or E4M3FN
    return {"fp8": native, "foreign": E4M3FN if native == E4M3FNUZ else E4M3FNUZ, "fp4": E2M1}[name]


def _pool(layout: mqa.IndexLayout | mqa.KVLayout, huge: bool) -> torch.Tensor:
    """Past 2 GiB, AMD's compiler addresses memory differently. Untouched, the pages are free."""
    blocks = 2**31 // layout.block_bytes + 2 if huge else 2
    return torch.empty((blocks, layout.block_bytes), dtype=torch.uint8)


@dataclass(frozen=True, kw_only=True)
class Call:
    backend: str = "triton"

    def __call__(self) -> None:
        raise NotImplementedError

    def is_offered(self) -> bool:
        return self.backend in mqa.Device.of("cpu").backends

    def __str__(self) -> str:
        chosen = [(f.name, getattr(self, f.name), f.default) for f in fields(self)]
        return " ".join(
            name if value is True else f"{name}={value}"
            for name, value, default in chosen
            if value != default and name != "backend"
        )


class _CacheCall(Call):
    def is_offered(self) -> bool:
        return self.backend in backends_for(mqa.Device.of("cpu"), self.cache().layout)


@dataclass(frozen=True)
class _IndexCall(_CacheCall):
    element: str
    block_size: int = 64
    shuffled: bool = False
    huge: bool = False
    head_dim: int = 128

    def cache(self) -> mqa.IndexCache:
        layout = mqa.IndexLayout(
            format=_element(self.element).name,
            head_dim=self.head_dim,
            block_size=self.block_size,
            shuffled=self.shuffled,
        )
        return mqa.IndexCache.from_blocks(layout, _pool(layout, self.huge))


@dataclass(frozen=True)
class Logits(_IndexCall):
    heads: int = 64
    foreign_queries: bool = False

    @property
    def converts_unshuffled_fp8(self) -> bool:
        return not self.shuffled and (self.element == "foreign" or self.foreign_queries)

    def __call__(self) -> None:
        cache = self.cache()
        layout, weights = cache.layout, torch.empty(1, self.heads)
        element = _element("foreign") if self.foreign_queries else layout.element
        q = torch.empty(1, self.heads, layout.key_bytes, dtype=element.dtype)
        scales = torch.empty(1, self.heads, layout.scales_per_key, dtype=layout.scale_dtype)
        plan = mqa.plan_logits(cache, ROWS, heads=self.heads, backend=self.backend)
        mqa.mqa_logits(q, weights, cache, plan, q_scales=scales.squeeze(2))


@dataclass(frozen=True)
class UnplannedLogits(Logits):
    def __call__(self) -> None:
        cache, tables = self.cache(), torch.zeros(1, 1, dtype=torch.int32)
        layout, weights = cache.layout, torch.empty(1, self.heads)
        q = torch.empty(1, self.heads, layout.key_bytes, dtype=layout.element.dtype)
        scales = torch.empty(1, self.heads, 4, dtype=torch.uint8) if layout.fp4 else None
        rows = mqa.DeviceRows.decode(tables, tables[0])
        with mock.patch.object(Batch, "runs_kernels", True):
            score(torch.empty(1, 1), q, scales, weights, cache, rows, 1, False)


@dataclass(frozen=True)
class IndexWrite(_IndexCall):
    def __call__(self) -> None:
        cache, keys = self.cache(), torch.empty(1, 128, dtype=torch.bfloat16)
        mqa.write_index_keys(cache, keys, [0])
        mqa.quantize_queries(keys[None], cache.layout)


@dataclass(frozen=True)
class QuantizedWrite(_IndexCall):
    def __call__(self) -> None:
        cache = self.cache()
        parts = parts_for(cache.layout).items()
        tensors = {name: torch.empty(1, *part.shape, dtype=part.dtype) for name, part in parts}
        write_quantized(cache, tensors, [0])


@dataclass(frozen=True)
class Gather(_IndexCall):
    def __call__(self) -> None:
        cache, tables = self.cache(), torch.zeros(1, 1, dtype=torch.int32)
        keys, scales = torch.empty(1, 128, dtype=torch.uint8), torch.empty(1, 1)
        backends.load("triton").gather(cache, tables, tables[0], keys, scales)


@dataclass(frozen=True)
class Planning(Call):
    form: str
    """A way to build `DeviceRows`."""
    attention: bool = False
    int64: bool = False

    def __call__(self) -> None:
        tables = torch.zeros(2, 2, dtype=torch.int64 if self.int64 else torch.int32)
        one = tables[0]
        rows = {
            "decode": lambda: mqa.DeviceRows.decode(tables, one),
            "ends": lambda: mqa.DeviceRows.decode(tables, tables),
            "prefill": lambda: mqa.DeviceRows.prefill(tables[:1], one[:1], one, 99),
            "ranges": lambda: mqa.DeviceRows.ranges(tables, one, one, one),
            "contiguous": lambda: mqa.DeviceRows.contiguous(one, one, 9),
            "host": lambda: ROWS,
        }[self.form]()
        with mock.patch.object(Batch, "runs_kernels", True):
            if self.attention:
                mqa.plan_attention(Attend(64).cache(), rows, heads=8)
            else:
                mqa.plan_logits(Logits("fp8").cache(), rows, heads=8)


class Copies(Call):
    def __call__(self) -> None:
        device, words = mqa.Device.of("cpu"), torch.empty(8, dtype=torch.int32)
        copies.copy_in(device, *[words] * 5)
        copies.copy_out(device, words, [(words, 0)], words, copies.Signals(*[words] * 5))


class TopK(Call):
    def __call__(self) -> None:
        mqa.top_k(torch.empty(1, 4096), [0], [4096], k=2048, backend=self.backend)


@dataclass(frozen=True)
class _KVCall(_CacheCall):
    head_dim: int
    element: str = "bf16"
    order: str = "shuffled"
    block_size: int | None = None
    token_scales: bool = False
    huge: bool = False
    value_head_dim: int | None = None

    def cache(self) -> mqa.KVCache:
        halves = {"bf16": torch.bfloat16, "f16": torch.float16}
        dtype = halves.get(self.element) or _element(self.element).dtype
        layout = mqa.KVLayout(
            kv_heads=8,
            head_dim=self.head_dim,
            block_size=self.block_size or default_block_size(dtype),
            dtype=dtype,
            order=self.order,
            token_scales=self.token_scales,
            value_head_dim=self.value_head_dim,
        )
        return mqa.KVCache.from_blocks(layout, _pool(layout, self.huge))


@dataclass(frozen=True)
class Attend(_KVCall):
    heads: int = 64
    kernel: str = "unified"
    sinks: bool = False
    softcap_and_alibi: bool = False

    @property
    def converts_unshuffled_fp8(self) -> bool:
        return self.order != "shuffled" and self.element in ("fp8", "foreign")

    def __call__(self) -> None:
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
    def __call__(self) -> None:
        vectors = torch.empty(1, 8, self.head_dim, dtype=torch.bfloat16)
        mqa.write_kv(self.cache(), vectors, vectors, [0])
