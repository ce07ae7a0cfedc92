"""Launches the planning kernels."""

from dataclasses import dataclass

import triton

from mqa_kernels.checks import with_contiguous_rows
from mqa_kernels.device import is_interpreted
from mqa_kernels.launch import LaunchSettings, launch
from mqa_kernels.planning.batch import Arrays, Batch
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
    launch(
        rows_kernel, shape.sequences + 1, device, LaunchSettings(num_warps=256 // device.lanes),
        arrays.rows, arrays.tables, arrays.tables.shape[1], arrays.errors,
        tables, *(None if column is None else column.contiguous() for column in columns), stride,
        shape.rows, shape.rows // max(1, shape.sequences), batch.block_size, batch.num_blocks,
        max_keys, batch.relative_width or MAX_CONTEXT, batch.window, reading,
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
        grid = min(triton.cdiv(len(scheduled.items), tile), programs)
        own, sizes = division.rows, division.group_sizes
        launch(
            schedule_kernel, grid, device, settings,
            counts, *scheduled, arrays.rows[own.start : own.stop], len(own), division.group_rows,
            sizes.start, sizes.stop - 1, division.max_groups, division.spare_items, division.tile,
            division.split_kv, division.wave, division.overhead_tiles, config,
        )  # fmt: skip
