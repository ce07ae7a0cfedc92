"""Rows on their way between host and device. The host's checks give the messages."""

from dataclasses import replace

import numpy as np
import torch

from mqa_kernels.checks import check_int, host_indices
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.planning.batch import Arrays, Batch
from mqa_kernels.planning.columns import Counts, Row
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.rows import MAX_CONTEXT, Rows


def upload(rows: Rows, batch: Batch) -> tuple[torch.Tensor, int]:
    """In one copy, and unchecked. Also returns the width of the tables."""
    tables = rows.block_tables[:, : -(-batch.shape.max_keys // batch.block_size)]
    columns = (rows.sequences, rows.starts, rows.ends, rows.first_new, tables)
    packed = torch.from_numpy(np.concatenate(columns, axis=None, dtype=np.int64))
    return packed.to(batch.device.torch_device, non_blocking=True), tables.shape[1]


def uploaded_rows(sent: torch.Tensor, width: int, batch: Batch) -> DeviceRows:
    count, table_shape = batch.shape.rows, (batch.shape.sequences, width)
    sequences, starts, ends, first_new, entries = sent.split([count] * 4 + [len(sent) - 4 * count])
    return DeviceRows(
        num_rows=count,
        max_query_len=batch.shape.max_query_len,
        block_tables=entries.view(table_shape),
        row_sequences=sequences,
        row_starts=starts,
        row_ends=ends,
        first_new=first_new,
    )


def download(rows: DeviceRows, batch: Batch) -> Rows:
    """Waits for the device. Raises what `Rows` would, and for a row that ends too late."""
    found = _rows(rows, batch)
    if batch.reads_cache:
        found = checked(found, batch)
    check_int(batch.keys_name, batch.shape.max_keys, found.longest, MAX_CONTEXT)
    if batch.relative_width:
        most = int((found.ends - found.starts).max(initial=0))
        check_int("max_seqlen_k", batch.relative_width, most, MAX_CONTEXT)
    return found


def checked(rows: Rows, batch: Batch) -> Rows:
    return rows.windowed(batch.window).checked(batch.block_size, batch.num_blocks)


def fill_on_host(arrays: Arrays, rows: Rows, batch: Batch) -> None:
    """What the planning kernels would write of checked rows. Any further rows are skipped."""
    origins = rows.first_new if batch.is_softmax else rows.starts * bool(batch.relative_width)
    lines = Row(rows.sequences, rows.starts, rows.ends, origins, shared_keys=0 * origins)
    for array in (arrays.counts, arrays.errors, arrays.tables):
        array.zero_()
    arrays.rows[len(rows) :] = torch.tensor(Row(-1, 0, 0, 0, 0))
    arrays.rows[: len(rows)] = torch.from_numpy(np.column_stack(lines))
    tables = torch.from_numpy(rows.block_tables[:, : arrays.tables.shape[1]])
    arrays.tables[: len(tables), : tables.shape[1]] = tables


def counts_on_host(rows: Rows, batch: Batch) -> tuple[Counts, ...]:
    """No items, but the partial results of a fixed split, so that limits hold as on a GPU."""
    first, *others = batch.divisions
    splits = (-(-rows.ends // first.tile) - rows.starts // first.tile).clip(max=first.split_kv)
    partials = int(splits[splits > 1].sum()) if first.softmax and batch.has_items else 0
    return Counts(0, 0, partials, 0), *[Counts(0, 0, 0, 0)] * len(others)


def _rows(rows: DeviceRows, batch: Batch) -> Rows:
    tables, lens, count = rows.block_tables, rows.context_lens, rows.num_rows
    if tables is None and lens is not None:  # Top-k needs no tables; packed ones are read in place.
        tables, lens = lens.new_zeros((len(lens), 0)), lens.clamp(min=0)
    if tables is not None and lens is not None:
        if rows.cu_seqlens_q is None:
            return Rows.decode(tables, lens, count)
        if not batch.skips_padding:
            return Rows.prefill(tables, lens, rows.cu_seqlens_q, count)
        padded = Rows.prefill(tables, lens, rows.cu_seqlens_q, count)
        used = int(rows.cu_seqlens_q[-1])
        return replace(padded, **{n: x[:used] for n, x in vars(padded).items() if x.ndim == 1})
    if rows.row_ends is None:
        raise InvalidArgument("rows has neither context_lens nor row_ends; it must have one")
    if tables is not None and rows.row_starts is None:
        return Rows.decode(tables, rows.row_ends, count)
    ends = host_indices("row_ends", rows.row_ends)
    starts = 0 * ends if rows.row_starts is None else host_indices("row_starts", rows.row_starts)
    if batch.clamps_ranges:
        starts, ends = starts.clip(0), ends.clip(max=batch.shape.max_keys)
    if tables is None or rows.row_sequences is None:
        return Rows.contiguous(starts, ends, rows.num_keys or 0)
    return Rows.ranges(tables, rows.row_sequences, starts, ends)
