"""What all the peers' logits functions share: planning, and filling the caller's buffer."""

from dataclasses import replace
from typing import Any

import torch

from mqa_kernels.aiter.arguments import check_output, indices_on, leading, may_read
from mqa_kernels.checks import with_contiguous_rows
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.logits import logits_into
from mqa_kernels.indexer.plan import LogitsPlan, logits_spec, needs_no_plan
from mqa_kernels.planning.device_rows import DeviceRows

_ROW_BYTES = 1024


def new_logits(
    like: torch.Tensor, rows: int, width: int, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """With the row stride that the engines' own top-k kernels expect."""
    stride = width + -width % (_ROW_BYTES // dtype.itemsize)
    return torch.empty_strided((rows, width), (stride, 1), dtype=dtype, device=like.device)


def decode_rows(
    q: torch.Tensor, tables_name: str, tables: torch.Tensor, context_lens: torch.Tensor
) -> DeviceRows:
    """For `q` `[batch, next_n, ...]`. The tables and lengths may have spare rows."""
    batch, next_n = q.shape[:2]
    tables = leading(tables_name, indices_on(q.device, tables_name, tables), batch)
    lens = leading("context_lens", indices_on(q.device, "context_lens", context_lens), batch)
    if lens.shape[1:] == (1,):
        # A row may end below 0, but the host would refuse such a length.
        lens = lens[:, 0].clamp(min=0) if may_read(lens) else lens[:, 0]
    return DeviceRows.decode(tables, lens, batch * next_n)


def score(
    out: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    cache: IndexCache,
    rows: DeviceRows,
    width: int,
    clean: bool,
    split_kv: int | None = None,
    **conventions: Any,
) -> None:
    """Fills the first `width` columns of `out`. `conventions` are fields of a `Batch`."""
    check_output("out", out, (len(rows), "width"), [torch.float32], q.device)
    out = leading("out", out, width, dim=1)
    most_keys = None if conventions.get("relative_width") else width
    spec = logits_spec(
        cache, rows, q.shape[1], most_keys, split_kv, None if split_kv else "balanced"
    )
    spec = replace(spec, batch=replace(spec.batch, **conventions), width=width)
    target, inputs = with_contiguous_rows(out), (q, q_scales, weights, cache)
    if needs_no_plan(spec, rows) and not clean:
        logits_into(
            target, *inputs, LogitsPlan(spec, spec.batch.new_buffer()), False, unplanned=rows
        )
    else:
        logits_into(target, *inputs, LogitsPlan.of(spec, rows), clean)
    if target is not out:
        out.copy_(target)
