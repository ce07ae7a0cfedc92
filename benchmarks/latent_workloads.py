"""Latent attention's workloads, in blocks of 64."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from benchmarks.harness import SKEWED, Run, sample_rows, shuffled_tables
from mqa_kernels import (
    Backend,
    DeviceSlots,
    KeyList,
    LatentCache,
    LatentLayout,
    LatentScoring,
    Rows,
    attend_latent,
    attend_sparse,
    plan_latent,
    reference_latent,
    write_latent,
)
from mqa_kernels.formats.latent_layout import VALUE_DIM, LatentFormat

BLOCK = 64
WINDOW = 128
SCORING = LatentScoring(softmax_scale=0.05)

_KEYS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Workload:
    description: str
    format: LatentFormat
    heads: int
    lens: Sequence[int]
    next_n: int = 1
    k: int = 0
    """Keys that a row selects, or 0 for all."""


DENSE = {
    "M1": Workload("BF16, 16 heads, 64 × 8K", "bfloat16", 16, [8192] * 64),
    "M2": Workload("BF16, 128 heads, 32 × 8K", "bfloat16", 128, [8192] * 32),
    "M3": Workload("BF16, 16 heads, one 128K and 63 × 2K", "bfloat16", 16, SKEWED),
    "M4": Workload("FP8 keys and queries, 16 heads, 64 × 8K", "fp8_e4m3fn", 16, [8192] * 64),
}
SPARSE = {
    "S1": Workload("656 bytes, 16 heads, 1 row", "fp8_656", 16, [32768], k=2048),
    "S2": Workload("656 bytes, 16 heads, 64 rows", "fp8_656", 16, [32768] * 64, k=2048),
    "S3": Workload("656 bytes, 64 heads, 16 rows", "fp8_656", 64, [32768] * 16, k=2048),
    "S4": Workload("656 bytes, 128 heads, 128 × 2 rows", "fp8_656", 128, [32768] * 128, 2, 2048),
    "S5": Workload("prefill, BF16, 16 heads, 4096 rows", "bfloat16", 16, [32768], 4096, 2048),
    "S6": Workload("prefill, BF16, 128 heads, 4096 rows", "bfloat16", 128, [32768], 4096, 2048),
}
V4 = {
    "V1": Workload("16 heads, 64 rows, top 512", "fp8_584", 16, [8192] * 64, k=512),
    "V2": Workload("64 heads, 64 rows, top 512", "fp8_584", 64, [8192] * 64, k=512),
    "V3": Workload("128 heads, 128 × 2 rows, top 1024", "fp8_584", 128, [8192] * 128, 2, 1024),
}


class Pool:
    """Random keys, as the library takes them and as FlashMLA does."""

    def __init__(self, format: LatentFormat, num_blocks: int, device: str) -> None:
        layout = LatentLayout(format=format, block_size=BLOCK)
        blocks = torch.zeros(num_blocks, layout.block_bytes, dtype=torch.uint8, device=device)
        self.cache = LatentCache.from_blocks(layout, blocks)
        for slots in torch.arange(self.cache.num_slots, device=device).split(_KEYS_AT_ONCE):
            keys = torch.randn(len(slots), layout.head_dim, device=device)
            write_latent(self.cache, keys, DeviceSlots(slots))
        used = blocks[:, : layout.data_bytes + layout.scale_bytes]
        dtype = torch.uint8 if layout.token.group else layout.token.dtype
        self.k_cache = used.view(dtype).unflatten(1, (BLOCK, 1, -1))


def token_slots(tables: torch.Tensor) -> torch.Tensor:
    """int32 `[sequences, keys]`: the slot of each key."""
    offsets = torch.arange(BLOCK, dtype=torch.int32, device=tables.device)
    return (tables[:, :, None] * BLOCK + offsets).flatten(1)


def padded_heads(q: torch.Tensor) -> torch.Tensor:
    """FlashMLA's sparse kernels take 64 or 128 heads. Padding them is not timed."""
    return torch.nn.functional.pad(q, (0, 0, 0, -q.shape[-2] % 64))


class Batch:
    """A workload's random data, and each contender's call, which gives `[rows, heads, 512]`."""

    def __init__(self, workload: Workload, device: str) -> None:
        torch.manual_seed(0)
        self.workload = w = workload
        tables, num_blocks = shuffled_tables(w.lens, BLOCK)
        self.rows = Rows.decode(tables, w.lens, len(w.lens) * w.next_n)
        self.tables, self.lens = tables.to(device), torch.tensor(w.lens).int().to(device)
        self.pool = Pool(w.format, num_blocks, device)
        self.layout = layout = self.pool.cache.layout
        q = torch.randn(len(w.lens), w.next_n, w.heads, layout.head_dim, device=device)
        self.q = q.to(layout.token.dtype if layout.takes_descale else torch.bfloat16)
        self.sample = sample_rows(len(self.rows))

        self.lists: list[tuple[Pool, torch.Tensor]] = []
        """Each source of keys with its slots `[sequences, next_n, k]`. V4's window comes first."""
        if w.format == "fp8_584":
            window = Pool(w.format, len(w.lens) * WINDOW // BLOCK, device)
            slots = torch.arange(window.cache.num_slots, dtype=torch.int32, device=device)
            self.lists.append((window, slots.view(-1, 1, WINDOW).repeat(1, w.next_n, 1)))
        if w.k:
            scores = torch.rand(len(w.lens), w.next_n, w.lens[0], device=device)
            positions = scores.topk(w.k).indices.sort().values
            slots = token_slots(self.tables).gather(1, positions.flatten(1))
            self.lists.append((self.pool, slots.view_as(positions)))

    def expected(self) -> torch.Tensor:
        """The reference's output for the sampled rows."""

        def keys(row: int) -> torch.Tensor:
            if not self.lists:
                slots = torch.from_numpy(self.rows.slots(row, BLOCK))
                return self.pool.cache.gather(slots.to(self.q.device))
            return torch.cat([x.cache.gather(own.flatten(0, 1)[row]) for x, own in self.lists])

        q = self.q.flatten(0, 1).float()[self.sample]
        return reference_latent(q, map(keys, self.sample), SCORING).output

    def ours(self, backend: Backend) -> Run:
        q, cache = self.q.flatten(0, 1), self.pool.cache
        if not self.lists:
            plan = plan_latent(cache, self.rows, heads=self.workload.heads, backend=backend)
            return lambda: attend_latent(q, cache, plan, SCORING).output
        keys, *extra = (KeyList(pool.cache, slots.flatten(0, 1)) for pool, slots in self.lists)
        options = {"extra_keys": extra[0] if extra else None, "backend": backend}
        return lambda: attend_sparse(q, keys, SCORING, **options).output

    def flash_mla(self, module: ModuleType, *, pads_heads: bool) -> Run:
        """`module` is FlashMLA, or ours of that name. FlashMLA's first call makes its schedule."""
        heads, k_cache = self.workload.heads, self.pool.k_cache
        q = padded_heads(self.q) if pads_heads and self.lists else self.q
        if self.lists and not self.layout.fp8:
            prefill = q[0], k_cache.flatten(0, 1), self.lists[0][1][0, :, None]
            return lambda: module.flash_mla_sparse_fwd(
                *prefill, SCORING.softmax_scale, use_legacy=True
            )[0][:, :heads]

        metadata, _ = module.get_mla_metadata()
        options = {"is_fp8_kvcache": bool(self.layout.fp8), "causal": not self.lists}
        if self.lists:
            (pool, options["indices"]), *extra = self.lists
            k_cache = pool.k_cache
            for pool, slots in extra:
                options |= {"extra_k_cache": pool.k_cache, "extra_indices_in_kvcache": slots}
        elif self.layout.fp8:
            metadata.tile_scheduler_metadata, metadata.num_splits = (
                module.get_mla_decoding_metadata(
                    self.lens, q.shape[1] * heads, 1, is_fp8_kvcache=True, use_legacy=True
                )
            )
            options |= dict.fromkeys(["descale_q", "descale_k"], torch.ones(1, device=q.device))
        arguments = q, k_cache, self.tables, self.lens, VALUE_DIM, metadata, None
        return lambda: module.flash_mla_with_kvcache(
            *arguments, SCORING.softmax_scale, use_legacy=True, **options
        )[0].flatten(0, 1)[:, :heads]
