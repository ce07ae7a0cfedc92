"""Attention beside FlashInfer and XQA: `python -m benchmarks.attention [A1 A2 ...]`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.harness import (
    SKEWED,
    Run,
    checked_error,
    chosen,
    print_setup,
    print_table,
    sample_rows,
    shuffled_tables,
    time_us,
)
from mqa_kernels import (
    KVCache,
    KVLayout,
    Rows,
    Scoring,
    attend,
    plan_attention,
    reference_attention,
    write_kv,
)
from mqa_kernels.formats.kv_layout import KVOrder, default_block_size

FP8 = torch.float8_e4m3fn
OUR_ERROR_LIMIT = 5e-3
PEER_ERROR_LIMIT = 0.1


@dataclass(frozen=True)
class Workload:
    description: str
    lens: Sequence[int]
    heads: int = 64
    kv_heads: int = 8
    head_dim: int = 64
    dtype: torch.dtype = torch.bfloat16
    window: int | None = None
    new_tokens: Sequence[int] | None = None
    """For each sequence. Decode, the default, has one."""


DECODE = {
    "A1": Workload("1 × 128K", [131072]),
    "A2": Workload("64 × 8K", [8192] * 64),
    "A3": Workload("64 × 8K, FP8", [8192] * 64, dtype=FP8),
    "A4": Workload("256 × 8K, window 128", [8192] * 256, window=128),
    "A5": Workload("32 × 8K, head size 128", [8192] * 32, head_dim=128),
    "A6": Workload("one 128K and 63 × 2K", SKEWED),
    "A7": Workload("64 × 8K, FP8, 8/1 heads", [8192] * 64, heads=8, kv_heads=1, dtype=FP8),
    "A8": Workload("64 × 1K", [1024] * 64),
    "A9": Workload("64 of 1000 to 1063, ending in mid-block", range(1000, 1064)),
}
PREFILL = {
    "P1": Workload("prefill, 2 × 4K", [4096] * 2, new_tokens=[4096] * 2),
    "P2": Workload(
        "a chunk of 512 at 8K, and 63 × 8K decodes", [8192] * 64, new_tokens=[512] + [1] * 63
    ),
}


class Batch:
    """A workload's random data on the GPU, and each contender's call on it."""

    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.workload = w = workload
        self.device = device
        self.block_size = default_block_size(w.dtype)
        self.tables, num_blocks = shuffled_tables(w.lens, self.block_size)
        self.cu_seqlens_q = np.cumsum([0, *(w.new_tokens or [1] * len(w.lens))])
        self.rows = Rows.prefill(self.tables, w.lens, self.cu_seqlens_q)
        shape = (num_blocks, self.block_size, w.kv_heads, w.head_dim)
        self.keys, self.values = (self._random(*shape).to(w.dtype) for _ in range(2))
        self.q = self._random(len(self.rows), w.heads, w.head_dim)
        self.sinks = torch.randn(w.heads, device=device) + 5
        self.sample = sample_rows(len(self.rows))

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def cache(self, order: KVOrder) -> KVCache:
        w = self.workload
        layout = KVLayout(
            kv_heads=w.kv_heads,
            head_dim=w.head_dim,
            block_size=self.block_size,
            dtype=w.dtype,
            order=order,
        )
        cache = KVCache.zeros(layout, len(self.keys), self.device)
        keys, values = (x.flatten(0, 1).bfloat16() for x in (self.keys, self.values))
        write_kv(cache, keys, values, torch.arange(len(keys)))
        return cache

    def expected(self, scoring: Scoring | None = None) -> torch.Tensor:
        """The reference's output for the sampled rows."""
        q, rows, window = self.q[self.sample], self.rows[self.sample], self.workload.window
        return reference_attention(q, self.cache("plain"), rows, scoring, window=window).output

    def ours(self, cache: KVCache, scoring: Scoring | None = None, **options: Any) -> Run:
        w = self.workload
        plan = plan_attention(cache, self.rows, heads=w.heads, window=w.window, **options)
        return lambda: attend(self.q, cache, plan, scoring).output

    def flashinfer(self, backend: str = "fa2", *, plans_each_call: bool = False) -> Run:
        import flashinfer

        w, lens = self.workload, torch.tensor(self.workload.lens)
        counts = -(-lens // self.block_size)
        pages = (
            torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int().cuda(),
            self.tables[torch.arange(self.tables.shape[1]) < counts[:, None]].cuda(),
            ((lens - 1) % self.block_size + 1).int().cuda(),
        )
        shape = (w.heads, w.kv_heads, w.head_dim, self.block_size)
        options = {
            "window_left": (w.window or 0) - 1,
            "q_data_type": self.q.dtype,
            "kv_data_type": w.dtype,
        }
        if w.new_tokens:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                self._scratch(), "NHD", backend=backend
            )
            wrapper.plan(
                torch.from_numpy(self.cu_seqlens_q).int().cuda(),
                *pages,
                *shape,
                causal=True,
                **options,
            )
        else:
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                self._scratch(), "NHD", use_tensor_cores=True
            )
            wrapper.plan(*pages, *shape, **options)
            if plans_each_call:
                return lambda: (
                    wrapper.plan(*pages, *shape, **options)
                    or wrapper.run(self.q, (self.keys, self.values))
                )
        return lambda: wrapper.run(self.q, (self.keys, self.values))

    def xqa(self) -> Run:
        from flashinfer.decode import xqa_batch_decode_with_kv_cache

        w = self.workload
        lens = torch.tensor(w.lens, dtype=torch.uint32, device="cuda")
        cache = ((self.keys, self.values), self._scratch(), self.tables.cuda(), lens, max(w.lens))
        return lambda: xqa_batch_decode_with_kv_cache(
            self.q, *cache, w.head_dim**-0.5, window_left=(w.window or 0) - 1
        )

    @staticmethod
    def _scratch() -> torch.Tensor:
        return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def compare(name: str, workload: Workload) -> dict[str, object]:
    batch = Batch(workload)
    shuffled, sinks = batch.cache("shuffled"), Scoring(sinks=batch.sinks)
    ours = {
        "ours": batch.ours(shuffled),
        "with sinks": batch.ours(shuffled, sinks),
        "plain layout": batch.ours(batch.cache("plain")),
    }
    if workload.new_tokens:
        ours["triton"] = batch.ours(shuffled, backend="triton")
        peers = {
            "FlashInfer FA2": batch.flashinfer("fa2"),
            "FlashInfer FA3": batch.flashinfer("fa3"),
        }
    else:
        ours["paged decode"] = batch.ours(shuffled, kernel="paged_decode")
        ours["gluon"] = batch.ours(shuffled, backend="gluon")
        ours["gluon, plain"] = batch.ours(batch.cache("plain"), backend="gluon")
        peers = {"FlashInfer": batch.flashinfer(), "XQA": batch.xqa()}

    expected = dict.fromkeys(ours | peers, batch.expected()) | {"with sinks": batch.expected(sinks)}
    errors = {
        who: checked_error(
            who,
            run()[batch.sample],
            expected[who],
            OUR_ERROR_LIMIT if who in ours else PEER_ERROR_LIMIT,
        )
        for who, run in (ours | peers).items()
    }
    times = time_us(peers | ours)
    ratio = max(times["ours"], times["with sinks"]) / min(times[peer] for peer in peers)
    error = max(errors[who] for who in ours)
    return {
        "": name,
        "Work": workload.description,
        **times,
        "Ratio": f"{ratio:.2f}",
        "Our error": f"{error:.1e}",
    }


if __name__ == "__main__":
    print_setup()
    for title, workloads in (("Decode, µs", DECODE), ("Prefill and mixed, µs", PREFILL)):
        print_table(title, (compare(*named) for named in chosen(workloads, sys.argv[1:]).items()))
