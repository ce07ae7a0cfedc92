"""Planning attention, once for all layers."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from mqa_kernels.attention.cache import KVCache
from mqa_kernels.attention.settings import AttentionSettings, TileSettings, attention_settings
from mqa_kernels.backends import choose_backend
from mqa_kernels.checks import check_choice, check_int, check_range
from mqa_kernels.device import Backend, Device
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.kv_layout import KVLayout
from mqa_kernels.planning import chunks
from mqa_kernels.planning.batch import Batch, BatchShape
from mqa_kernels.planning.causal import causal_divisions
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.plan import Plan, Spec
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows
from mqa_kernels.planning.schedule import Schedule, check_softmax_split

AttentionKernel: TypeAlias = Literal["unified", "paged_decode"]

MAX_GROUP = 64
"""Query heads to a KV head."""
PAGED_MAX_NEXT_N = 4


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Spec):
    """It has two divisions: one for rows that come alone or nearly so, and one for the rest.

    An empty one stays, so that a first call compiles the kernels of both.
    """

    layout: KVLayout
    kernel: AttentionKernel
    settings: tuple[TileSettings, TileSettings]

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * (self.layout.head_dim + self.layout.value_dim)

    @property
    def chunk_flops(self) -> int:
        return chunks.ATTENTION_CHUNK_FLOPS

    @property
    def scratch_bytes(self) -> int:
        partials = sum(counts.partials for counts in self.counts)
        return partials * self.heads * (self.layout.value_dim + 1) * 4

    def holds(self, rows: Rows) -> bool:
        is_suited = self.kernel == "unified" or suits_paged_decode(rows, self.heads, self.layout)
        return is_suited and not rows.starts.any()


class AttentionPlan(Plan[AttentionSpec]):
    @property
    def kernel(self) -> AttentionKernel:
        return self.spec.kernel


def suits_paged_decode(rows: Rows | DeviceRows, heads: int, layout: KVLayout) -> bool:
    """Whether every sequence has the same few rows, as paged decode requires."""
    batch = 0 if rows.block_tables is None else len(rows.block_tables)
    next_n = len(rows) // batch if batch else 1
    if not 1 <= next_n <= PAGED_MAX_NEXT_N or next_n * heads > MAX_GROUP * layout.kv_heads:
        return False
    if isinstance(rows, DeviceRows):
        return rows.cu_seqlens_q is None and (rows.context_lens is not None or next_n == 1)
    causal_ends = (rows.first_new[::next_n, None] + np.arange(1, next_n + 1)).clip(0)
    return np.array_equal(rows.sequences, np.arange(batch).repeat(next_n)) and np.array_equal(
        rows.ends, causal_ends.ravel()
    )


def plan_attention(
    cache: KVCache,
    rows: Rows | DeviceRows,
    *,
    heads: int,
    window: int | None = None,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    kernel: AttentionKernel = "unified",
    backend: Backend | None = None,
    device: Device | None = None,
    settings: AttentionSettings | None = None,
) -> AttentionPlan:
    """Checks `rows` against `cache` and divides the work. The plan serves any cache like it.

    With `DeviceRows` it never waits for the device: see `update` and `check` on the plan.

    Args:
        heads: query heads, a multiple of the cache's KV heads.
        window: a row sees only its last `window` keys, its own among them.
        split_kv: split every row so many ways. Refused with the balanced schedule.
        schedule: "balanced", the default without `split_kv`, splits long rows more than short ones.
        kernel: "paged_decode" takes only batches in which every sequence has the same 1 to 4 rows.
        device, settings: replace those of the cache's device, to compile for or tune another.
    """
    check_softmax_split(split_kv, schedule)
    spec = attention_spec(cache, rows, heads, window, kernel, split_kv, backend, device, settings)
    return AttentionPlan.of(spec, rows)


def attention_spec(
    cache: KVCache,
    rows: Rows | DeviceRows,
    heads: int,
    window: int | None,
    kernel: AttentionKernel,
    split_kv: int | None = None,
    backend: Backend | None = None,
    device: Device | None = None,
    settings: AttentionSettings | None = None,
) -> AttentionSpec:
    check_choice("kernel", kernel, ("unified", "paged_decode"))
    layout, kv_heads = cache.layout, cache.layout.kv_heads
    heads = check_int(
        "the number of query heads", heads, kv_heads, MAX_GROUP * kv_heads, multiple_of=kv_heads
    )
    if isinstance(rows, Rows):
        check_range("row_starts", rows.starts, 0, 0)
    elif rows.row_starts is not None:
        raise InvalidArgument("rows has row_starts; attention takes decode or prefill rows")
    window = check_int("window", MAX_CONTEXT if window is None else window, 1, 2**31 - 1)
    if kernel == "paged_decode" and not suits_paged_decode(rows, heads, layout):
        raise InvalidArgument(
            f"kernel is 'paged_decode'; every sequence must have the same 1 to {PAGED_MAX_NEXT_N} "
            f"causal rows, with at most {MAX_GROUP} query vectors to a KV head"
        )
    device = device or cache.device
    is_default, backend = backend is None, choose_backend(device, layout, backend)
    batch = Batch(
        device=device,
        backend=backend,
        backend_is_default=is_default,
        shape=BatchShape.of(rows, layout.block_size, None),
        block_size=layout.block_size,
        num_blocks=cache.num_blocks,
        window=min(window, MAX_CONTEXT),
    )
    # A program holds all the query heads of a KV head.
    group = heads // kv_heads
    least = 1 << (group - 1).bit_length()
    settings = settings or attention_settings(device, layout, backend)
    wide = settings.wide.holding(least)
    fits_narrow = least <= settings.narrow.max_queries
    narrow = settings.narrow.holding(least) if fits_narrow else replace(wide, queries=least)
    if kernel == "paged_decode" and narrow.max_queries >= MAX_GROUP:
        wide = narrow.holding(MAX_GROUP)  # No group is larger, so decode's tiles can take them all.
    wide = settings.hopper or wide

    rows_held = narrow.queries // group, wide.queries // group
    # Each item takes a program for every KV head.
    divisions = causal_divisions(batch, (narrow, wide), rows_held, kv_heads, int(split_kv or 0))
    return AttentionSpec(
        batch=replace(batch, divisions=divisions),
        layout=layout,
        heads=heads,
        split_kv=int(split_kv or 0),
        counts=tuple(division.capacity for division in divisions),
        kernel=kernel,
        settings=(narrow, wide),
    )
