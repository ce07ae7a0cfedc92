"""The indexer's workloads: 64 heads of 128, in blocks of 64."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.harness import SKEWED, Run, sample_rows, shuffled_tables
from mqa_kernels import (
    IndexCache,
    IndexLayout,
    Rows,
    mqa_logits,
    plan_logits,
    plan_select,
    quantize_queries,
    reference_logits,
    select,
    write_index_keys,
)

HEADS = 64
K = 2048


@dataclass(frozen=True)
class Workload:
    description: str
    lens: Sequence[int]
    next_n: int = 1
    one_sequence: bool = False
    ragged: bool = False
    """One sequence whose keys lie end to end, with no paging."""


WORKLOADS = {
    "L1": Workload("1 × 128K", [131072]),
    "L2": Workload("16 × 32K", [32768] * 16),
    "L3": Workload("64 × 32K, next_n 2", [32768] * 64, next_n=2),
    "L4": Workload("256 × 8K", [8192] * 256),
    "L5": Workload("one 128K and 63 × 2K", SKEWED),
    "L6": Workload("6144 × 33280, one sequence", [33280] * 6144, one_sequence=True),
    "R1": Workload(
        "ragged, 4096 causal rows × 32K", range(32768 - 4095, 32769), one_sequence=True, ragged=True
    ),
    "R2": Workload("ragged, 6144 × 33280", [33280] * 6144, one_sequence=True, ragged=True),
}


class Batch:
    """A workload's random data on the GPU, and each contender's call on it."""

    def __init__(self, workload: Workload, layout: IndexLayout, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.workload, self.device = workload, device
        owners = workload.lens[-1:] if workload.one_sequence else workload.lens
        tables, num_blocks = shuffled_tables(owners, layout.block_size)
        self.tables = tables.expand(len(workload.lens), -1).contiguous()
        self.rows = Rows.decode(self.tables, workload.lens, len(workload.lens) * workload.next_n)
        self.blocks = torch.empty(num_blocks, layout.block_bytes, dtype=torch.uint8, device=device)
        self.cache = IndexCache.from_blocks(layout, self.blocks)
        keys = torch.randn(self.cache.num_slots, layout.head_dim, device=device)
        write_index_keys(
            self.cache, keys, torch.arange(len(keys)), key_scales="pow2" if layout.fp4 else "exact"
        )
        if workload.ragged:
            codes, scales = self.cache.gather(torch.arange(len(keys), device=device))
            self.contiguous = (codes.view(layout.element.dtype), scales.flatten())
            self.cache = IndexCache.contiguous(*self.contiguous)
            self.rows = Rows.contiguous(self.rows.starts, self.rows.ends, len(keys))
        q = torch.randn(len(self.rows), HEADS, layout.head_dim, device=device)
        self.q, self.q_scales = (
            quantize_queries(q, layout) if layout.fp4 else (q.to(layout.element.dtype), None)
        )
        self.weights = torch.randn(len(self.rows), HEADS, device=device)
        self.sample = sample_rows(len(self.rows))

    def expected(self) -> torch.Tensor:
        """The reference's logits for the sampled rows."""
        pick = self.sample
        q_scales = None if self.q_scales is None else self.q_scales[pick]
        return reference_logits(
            self.q[pick],
            self.weights[pick],
            self.cache,
            self.rows[pick],
            self.rows.longest,
            q_scales=q_scales,
        )

    def logits(self, **options: Any) -> Run:
        plan = plan_logits(self.cache, self.rows, heads=HEADS, **options)
        # Like the peer, we leave the columns past a row's end alone.
        return lambda: mqa_logits(
            self.q, self.weights, self.cache, plan, q_scales=self.q_scales, clean=False
        )

    def select(self, **options: Any) -> Run:
        plan = plan_select(self.cache, self.rows, heads=HEADS, k=K, **options)
        return lambda: (
            select(self.q, self.weights, self.cache, plan, q_scales=self.q_scales).indices
        )

    def deepgemm_logits(self) -> Run:
        import deep_gemm

        if self.workload.ragged:
            bounds = [
                torch.from_numpy(x).int().to(self.device)
                for x in (self.rows.starts, self.rows.ends)
            ]
            return lambda: deep_gemm.fp8_mqa_logits(
                self.q, self.contiguous, self.weights, *bounds, clean_logits=False
            )
        next_n, width = self.workload.next_n, self.rows.longest
        ends = torch.from_numpy(self.rows.ends).view(-1, next_n).int().to(self.device)
        schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, 64, deep_gemm.get_num_sms())
        q, cache = self.q.unflatten(0, (-1, next_n)), self.blocks.view(-1, 64, 1, 132)
        arguments = (q, cache, self.weights, ends, self.tables.to(self.device), schedule, width)
        return lambda: deep_gemm.fp8_paged_mqa_logits(*arguments)

    def peers_select(self) -> Run:
        """DeepGEMM's logits, then FlashInfer's top-k of them, in no order."""
        import flashinfer

        logits = self.deepgemm_logits()
        return lambda: flashinfer.top_k(logits(), K)[1]
