"""One whole layer of DeepSeek V3.2: append a token to both caches, select, and attend."""

from collections.abc import Callable
from typing import TypeAlias

import torch

from benchmarks import index_workloads
from benchmarks.harness import checked_error
from benchmarks.latent_workloads import BLOCK, SCORING, Pool, Workload, padded_heads, token_slots
from mqa_kernels import (
    Backend,
    DeviceSlots,
    IndexLayout,
    KeyList,
    attend_sparse,
    plan_select,
    plan_sparse,
    reference_latent,
    select,
    write_index_keys,
    write_latent,
)

Chain: TypeAlias = Callable[[], tuple[torch.Tensor, torch.Tensor]]
"""Gives the output `[rows, heads, 512]`, and the keys that it selected."""

LAYERS = {
    "D1": Workload("16 heads, 64 × 32K", "fp8_656", 16, [32768] * 64, k=2048),
    "D2": Workload("16 heads, 1 × 128K", "fp8_656", 16, [131072], k=2048),
}


class Layer:
    """A workload's random data, and each contender's chain of kernels on it."""

    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = w = workload
        indexing = index_workloads.Workload(w.description, w.lens)
        self.index = index = index_workloads.Batch(indexing, IndexLayout(block_size=BLOCK), device)
        self.pool = Pool(w.format, index.cache.num_blocks, device)
        self.layout, self.slots = self.pool.cache.layout, token_slots(index.tables.to(device))
        self.new_slots = DeviceSlots(self.slots[:, -1].long())
        self.q, self.keys, self.index_keys = (
            torch.randn(len(w.lens), *shape, dtype=torch.bfloat16, device=device)
            for shape in ((w.heads, 576), (576,), (index.cache.layout.head_dim,))
        )

    def ours(self, backend: Backend) -> Chain:
        """`backend` is the attention's. The selection is of positions."""
        w, index, cache = self.workload, self.index, self.pool.cache
        selecting = plan_select(index.cache, index.rows, heads=index_workloads.HEADS, k=w.k)
        attending = plan_sparse(cache, index.rows, heads=w.heads, k=w.k, backend=backend)

        def chain() -> tuple[torch.Tensor, torch.Tensor]:
            write_index_keys(index.cache, self.index_keys, self.new_slots)
            write_latent(cache, self.keys, self.new_slots)
            positions = select(index.q, index.weights, index.cache, selecting).indices
            keys = KeyList(cache, positions, plan=attending)
            return attend_sparse(self.q, keys, SCORING).output, positions

        return chain

    def peers(self) -> Chain:
        """DeepGEMM, FlashInfer's top-k and FlashMLA. The selection is of slots.

        They have no writers, so their chain appends nothing.
        """
        import flash_mla
        import flashinfer

        w, logits, q = self.workload, self.index.deepgemm_logits(), padded_heads(self.q[:, None])
        lens, (metadata, _) = self.slots.new_tensor(w.lens), flash_mla.get_mla_metadata()

        def chain() -> tuple[torch.Tensor, torch.Tensor]:
            slots = flashinfer.top_k_page_table_transform(logits(), self.slots, lens, w.k)
            out, _ = flash_mla.flash_mla_with_kvcache(
                q, self.pool.k_cache, None, None, 512, metadata, None, SCORING.softmax_scale,
                is_fp8_kvcache=True, indices=slots[:, None], use_legacy=True,
            )  # fmt: skip
            return out[:, 0, : w.heads], slots

        return chain

    def checked_error(self, who: str, chain: Chain, limit: float, *, gives_slots: bool) -> float:
        """Rounding may swap keys with close scores, so the output is judged on its own keys."""
        pick = self.index.sample
        output, chosen = (x[pick] for x in chain())
        if gives_slots:
            ordered, positions = self.slots[pick].sort()
            chosen = positions.gather(1, torch.searchsorted(ordered, chosen))
        logits = self.index.expected()
        scores = logits.gather(1, chosen.long()).sort(descending=True).values
        checked_error(f"the selection of {who}", scores, logits.topk(self.workload.k).values, 1e-2)
        keys = self.pool.cache.gather(self.slots[pick].gather(1, chosen.long()))
        return checked_error(
            who, output, reference_latent(self.q[pick], keys, SCORING).output, limit
        )
