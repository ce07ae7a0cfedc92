"""Planning the logits, once for all layers."""

from dataclasses import dataclass, replace
from typing import Self

from mqa_kernels.backends import choose_backend
from mqa_kernels.checks import check_int, checks_wait
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.settings import IndexerSettings, indexer_settings
from mqa_kernels.planning import chunks
from mqa_kernels.planning.batch import Batch, BatchShape, bucket
from mqa_kernels.planning.device_rows import MAX_UNPLANNED_SEQUENCES, DeviceRows
from mqa_kernels.planning.plan import Plan, Spec
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows
from mqa_kernels.planning.schedule import Division, Schedule, check_split

MAX_HEADS = 128


@dataclass(frozen=True, kw_only=True)
class LogitsSpec(Spec):
    layout: IndexLayout
    width: int
    width_follows_rows: bool
    """It then grows with each step. One that the caller chose is steady already."""
    settings: IndexerSettings

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * self.layout.head_dim

    @property
    def chunk_flops(self) -> int:
        return chunks.LOGITS_CHUNK_FLOPS

    def holds(self, rows: Rows) -> bool:
        return rows.longest <= self.width

    def padded(self) -> Self:
        width = bucket(self.width) if self.width_follows_rows else self.width
        return replace(super().padded(), width=width)


class LogitsPlan(Plan[LogitsSpec]):
    @property
    def width(self) -> int:
        return self.spec.width


def needs_no_plan(spec: LogitsSpec, rows: DeviceRows) -> bool:
    """Whether `decode_logits_kernel` can serve a call that is to be made only once."""
    batch, (division,) = spec.batch, spec.batch.divisions
    is_decode = (
        rows.block_tables is not None and rows.row_starts is None and rows.cu_seqlens_q is None
    )
    return (
        is_decode
        and batch.runs_kernels
        and spec.settings.narrow.body != "gluon"
        and not (division.split_kv or batch.shape.is_prefill or checks_wait())
        and rows.max_query_len <= min(2, division.group_rows)
        and 0 < batch.shape.sequences <= MAX_UNPLANNED_SEQUENCES
    )


def legacy_split_kv(
    device: Device, num_rows: int, *, shuffled: bool = False, waves_per_eu: int = 2
) -> int:
    """AITER's SplitKV: the compute units a row gets, rounded up to fives, times the waves."""
    if device.arch == "gfx1250":
        waves_per_eu = 2 * (4 if shuffled else 1)
    units_per_row = max(1, device.compute_units // max(1, num_rows))
    return 5 * -(-units_per_row // 5) * waves_per_eu


def plan_logits(
    cache: IndexCache,
    rows: Rows | DeviceRows,
    *,
    heads: int,
    width: int | None = None,
    split_kv: int | None = None,
    schedule: Schedule | None = None,
    backend: Backend | None = None,
    device: Device | None = None,
    settings: IndexerSettings | None = None,
) -> LogitsPlan:
    """Checks `rows` against `cache` and divides the work. The plan serves any cache like it.

    With `DeviceRows` it never waits for the device: see `update` and `check` on the plan.

    Args:
        heads: query heads in a row.
        width: columns of the result. The default is the longest row's end, or for `DeviceRows`
            all the keys that the tables can hold.
        split_kv: split every row so many ways. Refused with the balanced schedule.
        schedule: "balanced" splits long rows more than short ones. "legacy" splits every row
            alike: by `split_kv`, or as `legacy_split_kv` says. With neither argument the work is
            balanced, but the plan reports "legacy" and that formula, as callers of AITER expect.
        device, settings: replace those of the cache's device, to compile for or tune another.
    """
    spec = logits_spec(cache, rows, heads, width, split_kv, schedule, backend, device, settings)
    return LogitsPlan.of(spec, rows)


def logits_spec(
    cache: IndexCache,
    rows: Rows | DeviceRows,
    heads: int,
    width: int | None,
    split_kv: int | None,
    schedule: Schedule | None,
    backend: Backend | None = None,
    device: Device | None = None,
    settings: IndexerSettings | None = None,
) -> LogitsSpec:
    check_split(split_kv, schedule)
    heads = check_int("the number of query heads", heads, 1, MAX_HEADS)
    layout, device = cache.layout, device or cache.device
    chosen = choose_backend(device, layout, backend)
    settings = settings or indexer_settings(device, layout, chosen, heads)
    longest = rows.longest if isinstance(rows, Rows) else None
    if width is not None:
        width = check_int("width", width, longest or 0, MAX_CONTEXT)
    shape = BatchShape.of(rows, layout.block_size, width)
    is_fixed = split_kv is not None or schedule == "legacy"
    if schedule != "balanced":
        split_kv = split_kv or legacy_split_kv(device, len(rows), shuffled=layout.shuffled)

    tiling = settings.wide if shape.is_prefill else settings.narrow
    division = Division(
        rows=range(shape.rows),
        group_rows=tiling.max_rows(heads),
        group_sizes=range(1, tiling.max_rows(heads) + 1),
        max_groups=shape.rows,
        tile=tiling.tile,
        max_tiles=-(-shape.max_keys // tiling.tile),
        split_kv=int(split_kv or 0) if is_fixed else 0,
        wave=device.compute_units * tiling.programs_per_unit,
        overhead_tiles=tiling.overhead_tiles,
    )
    return LogitsSpec(
        batch=Batch(
            device=device,
            backend=chosen,
            backend_is_default=backend is None,
            shape=shape,
            block_size=layout.block_size,
            num_blocks=cache.num_blocks,
            divisions=(division,),
        ),
        layout=layout,
        heads=heads,
        split_kv=int(split_kv or 0),
        counts=(division.capacity,),
        width=next(size for size in (width, longest, shape.max_keys) if size is not None),
        width_follows_rows=width is None and longest is not None,
        settings=settings,
    )
