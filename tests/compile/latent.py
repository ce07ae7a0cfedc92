"""Calls of latent attention, dense and sparse."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch

import mqa_kernels as mqa
from mqa_kernels.latent.call import PackedTables, Results
from mqa_kernels.latent.dense import dense_into
from mqa_kernels.latent.sparse import sparse_into
from tests.compile.calls import ROWS, _CacheCall, _element, _pool

INDICES = torch.zeros(1, 64, dtype=torch.int64)


@dataclass(frozen=True)
class LatentCall(_CacheCall):
    format: str
    """Or fp8 for the device's own flavour with one scale, or foreign for the other."""
    heads: int = 16
    block_size: int = 64
    huge: bool = True
    fp8_queries: bool = False

    def cache(self) -> mqa.LatentCache:
        name = _element(self.format).name if self.format in ("fp8", "foreign") else self.format
        layout = mqa.LatentLayout(format=name, block_size=self.block_size)
        return mqa.LatentCache.from_blocks(layout, _pool(layout, self.huge))

    def inputs(self) -> tuple[torch.Tensor, mqa.LatentScoring]:
        dtype = torch.float16 if self.format.startswith("float16") else torch.bfloat16
        dtype = _element("fp8").dtype if self.fp8_queries else dtype
        q = torch.empty(1, self.heads, self.cache().layout.head_dim, dtype=dtype)
        return q, mqa.LatentScoring(softmax_scale=1.0, sinks=torch.empty(self.heads))


@dataclass(frozen=True)
class Dense(LatentCall):
    packed: bool = False

    def __call__(self) -> None:
        cache, (q, scoring) = self.cache(), self.inputs()
        plan = mqa.plan_latent(cache, ROWS, heads=self.heads, backend=self.backend)
        tables = PackedTables(*INDICES.int().expand(2, -1)) if self.packed else None
        dense_into(Results.for_queries(q), q, cache, plan, scoring, None, tables)


@dataclass(frozen=True)
class Sparse(LatentCall):
    slots: bool = False
    """As the peers' names take them, with the results that only those return."""
    window: bool = False
    """V4: a window beside the list."""

    def __call__(self) -> None:
        cache, (q, scoring) = self.cache(), self.inputs()
        results = Results.for_queries(q)
        if self.slots:
            results = results._replace(key_lse=results.lse, peaks=results.lse)
            lists = [mqa.KeyList(cache, INDICES.int(), lengths=INDICES[0, :1])] * (1 + self.window)
        else:
            plan = mqa.plan_sparse(cache, ROWS, heads=self.heads, k=64, backend=self.backend)
            lists = [mqa.KeyList(cache, plan=plan)] * self.window
            lists.append(mqa.KeyList(cache, INDICES.int(), plan=plan, lengths=plan.row_ends))
        sparse_into(results, q, lists, scoring, backend=self.backend)


def latent_calls(backends: tuple[str, ...]) -> Iterator[LatentCall]:
    """A dense call compiles both its narrow and its wide settings."""
    for backend in backends:
        yield Dense("bfloat16", huge=False, backend=backend)
        yield Dense("bfloat16", 128, backend=backend)
        yield Dense("float16", 12, block_size=24, backend=backend)
        yield Dense("fp8", block_size=1, packed=True, backend=backend)
        yield Dense("foreign", 8, backend=backend)
        yield Dense("fp8_656", backend=backend)
    yield Dense("fp8", fp8_queries=True, backend="gluon_hopper")
    for backend, heads in product(backends, (16, 128)):
        yield Sparse("bfloat16", heads, block_size=1, slots=True, backend=backend)
        yield Sparse("fp8", heads, backend=backend)
        yield Sparse("fp8_656", heads, backend=backend)
        yield Sparse("bfloat16_512", heads, window=True, backend=backend)
        yield Sparse("fp8_584", heads, window=True, backend=backend)
        yield Sparse("fp8_584_fnuz", heads, block_size=2, slots=True, window=True, backend=backend)
        yield Sparse("fp8_544", heads, block_size=1, slots=True, huge=False, backend=backend)
