"""Launches the planning kernels."""

from dataclasses import dataclass

import triton

from mqa_kernels.checks import with_contiguous_rows
from mqa_kernels.device import is_interpreted
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.planning.batch import Arrays, Batch
from mqa_kernels.planning.device_code.decode import decode_plan_kernel
from mqa_kernels.planning.device_code.rows import rows_kernel
from mqa_kernels.planning.device_code.schedule import schedule_kernel
from mqa_kernels.planning.device_rows import DeviceRows, tensors_of
from mqa_kernels.planning.rows import MAX_CONTEXT, TABLE_PADDING


@dataclass(frozen=True)
class RowsConfig:
    softmax: bool
    clamps_ranges: bool
    skips_padding: bool
    is_relative: bool
    tile: int = 256
    """Rows in one loop step."""
    entries: int = 2048
    """Block ids in one loop step."""
    table_padding: int = TABLE_PADDING


@dataclass(frozen=True)
class ScheduleConfig:
    softmax: bool
    tile: int
    """Rows, groups or items in one step."""


def fill(arrays: Arrays, rows: DeviceRows, batch: Batch) -> None:
    device, shape, softmax = batch.device, batch.shape, batch.is_softmax
    tables, *columns = tensors_of(rows)
    max_keys, stride = shape.max_keys, 0
    if tables is not None:
        tables = with_contiguous_rows(tables)
        max_keys, stride = min(max_keys, tables.shape[1] * batch.block_size), tables.stride(0)
    reading = RowsConfig(
        softmax, batch.clamps_ranges, batch.skips_padding, batch.relative_width > 0
    )
    columns = [None if column is None else column.contiguous() for column in columns]
    outputs = arrays.rows, arrays.tables, arrays.tables.shape[1], arrays.errors
    pool = batch.block_size, batch.num_blocks, max_keys
    settings = LaunchSettings(num_warps=256 // device.lanes)

    # The kernels that are not needed get an empty grid, which compiles them for other batches.
    is_planned = False
    if _is_softmax_decode(rows, batch):
        first, scheduled = batch.divisions[0], arrays.scheduled[0]
        is_planned = 0 < shape.rows == shape.sequences <= reading.tile
        launch(
            decode_plan_kernel, shape.rows * is_planned, device, settings,
            *outputs, tables, columns[0], stride, *pool, batch.window,
            arrays.counts, scheduled.items, scheduled.merges, first.spare_items, first.tile,
            first.split_kv, first.wave, first.overhead_tiles, reading,
        )  # fmt: skip
    launch(
        rows_kernel, 0 if is_planned else shape.sequences + 1, device, settings,
        *outputs, tables, *columns, stride, shape.rows, shape.rows // max(1, shape.sequences),
        *pool, batch.relative_width or MAX_CONTEXT, batch.window, reading,
    )  # fmt: skip
    if not batch.has_items:
        return

    # The interpreter runs one program, and scans one element, at a time.
    tile, programs = (32, 1) if is_interpreted() else (512, device.compute_units)
    # Left to choose, NVIDIA's assembler takes too few registers, and spills.
    options = (("maxnreg", 128),) if device.arch.startswith("sm_") else ()
    settings = LaunchSettings(num_warps=max(1, tile // device.lanes), compiler_options=options)
    config = ScheduleConfig(softmax, tile)
    for division, counts, scheduled in zip(
        batch.divisions, arrays.counts, arrays.scheduled, strict=True
    ):
        grid = 0 if is_planned else min(triton.cdiv(len(scheduled.items), tile), programs)
        own, sizes = division.rows, division.group_sizes
        launch(
            schedule_kernel, grid, device, settings,
            counts, *scheduled, arrays.rows[own.start : own.stop], len(own), division.group_rows,
            sizes.start, sizes.stop - 1, division.max_groups, division.spare_items, division.tile,
            division.split_kv, division.wave, division.overhead_tiles, config,
        )  # fmt: skip


def _is_softmax_decode(rows: DeviceRows, batch: Batch) -> bool:
    is_decode = rows.context_lens is not None and rows.cu_seqlens_q is None
    return is_decode and batch.is_softmax and batch.has_items and batch.reads_cache
