"""MQA logits: how much each cached key matters to each query row."""

from typing import Any

import torch

from mqa_kernels.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_planned_for,
    check_same_device,
    check_shape,
    check_tensor,
)
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.formats.index_layout import IndexLayout
from mqa_kernels.indexer import backends
from mqa_kernels.indexer.cache import IndexCache, from_operands, operands
from mqa_kernels.indexer.plan import LogitsPlan
from mqa_kernels.indexer.write import quantize_queries
from mqa_kernels.operators import operator
from mqa_kernels.planning.chunks import Pause
from mqa_kernels.planning.device_rows import DeviceRows
from mqa_kernels.planning.plan import Plan, Work


def check_index_queries(
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    layout: IndexLayout,
    rows: int,
    heads: int,
) -> None:
    quantised = [layout.element.dtype] if layout.fp4 else list(FP8_BY_DTYPE)
    size = layout.key_bytes if q.dtype in quantised else layout.head_dim
    check_choice("the dtype of q", q.dtype, (*quantised, *FLOAT_DTYPES))
    check_shape("q", q.shape, (rows, heads, size))
    check_tensor("weights", weights, (rows, heads), FLOAT_DTYPES)
    if q_scales is None:
        if q.dtype == torch.uint8:
            raise InvalidArgument("q_scales is missing; FP4 queries need it")
    elif q.dtype in FLOAT_DTYPES:
        raise InvalidArgument(f"q_scales is set; it is for quantised queries, and q is {q.dtype}")
    else:
        shape = (rows, heads, 4) if layout.fp4 else (rows, heads)
        check_tensor("q_scales", q_scales, shape, [layout.scale_dtype])


def check_index_call(
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    cache: IndexCache,
    plan: Plan[Any],
) -> None:
    check_index_queries(q, q_scales, weights, plan.layout, plan.num_rows, plan.heads)
    tensors = {"q": q, "q_scales": q_scales, "weights": weights, "cache": cache.values}
    check_same_device(plan.device.torch_device, **tensors)


def mqa_logits(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    plan: LogitsPlan,
    *,
    q_scales: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    clean: bool = True,
    between_runs: Pause | None = None,
) -> torch.Tensor:
    """`logits[r, j] = Σ_h weights[r, h] · relu(q[r, h] · key[j])`, for j in row r's range.

    The result is float32 `[rows, plan.width]`, and the same bit for bit under every plan.

    Args:
        q: `[rows, heads, head_dim]`. Floats are quantised to the cache's format first. FP8 is used
            as it is, and so is FP4: uint8 `[rows, heads, head_dim / 2]`.
        weights: float `[rows, heads]`, with any softmax scale folded in.
        q_scales: for FP4 queries, E8M0 bytes `[rows, heads, 4]`. For FP8 queries, optional
            float32 `[rows, heads]`, by which the weights are multiplied.
        out: where to put the result. Its rows may lie any distance apart.
        clean: set the columns outside a row's range to -inf. Otherwise they are left alone.
        between_runs: launch a long call in chunks, and call this before each but the first.
    """
    check_planned_for(cache, plan)
    if out is None:
        out = q.new_empty((plan.num_rows, plan.width), dtype=torch.float32)
    if between_runs is None:
        values, scales = operands(cache)
        _mqa_logits(out, q, q_scales, weights, values, scales, *plan.operands, clean)
    else:
        logits_into(out, q, q_scales, weights, cache, plan, clean, between_runs)
    return out


@operator("out")
def _mqa_logits(
    out: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor | None,
    plan_name: str,
    buffer: torch.Tensor,
    layer_tables: torch.Tensor | None,
    clean: bool,
) -> None:
    plan = LogitsPlan.named(plan_name, buffer, layer_tables)
    logits_into(out, q, q_scales, weights, from_operands(plan.layout, values, scales), plan, clean)


def logits_into(
    out: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    cache: IndexCache,
    plan: LogitsPlan,
    clean: bool,
    pause: Pause | None = None,
    unplanned: DeviceRows | None = None,
) -> None:
    check_index_call(q, q_scales, weights, cache, plan)
    check_same_device(q.device, out=out)
    check_tensor("out", out, (plan.num_rows, plan.width), [torch.float32])
    if not out[:1].is_contiguous():
        raise InvalidArgument(f"out has strides {out.stride()}; each row must be contiguous")
    (work,) = plan.work()
    if clean:
        backends.load(plan.backend).mask(work, out)
    score(out, q, q_scales, weights, cache, work._replace(unplanned=unplanned), pause)


def score(
    out: torch.Tensor,
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    cache: IndexCache,
    work: Work,
    pause: Pause | None,
) -> None:
    """Takes checked arguments, and leaves the columns outside a row's range alone."""
    if q_scales is not None:
        q_scales = _aligned(q_scales)
    if q.dtype in FLOAT_DTYPES:
        q, q_scales = quantize_queries(q, cache.layout, backend=work.backend)
    backends.load(work.backend).logits(
        q.contiguous(), q_scales, _aligned(weights), cache, work, pause, out
    )


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A slice of rows may start anywhere, and another alignment would cause a compile."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.storage_offset() * tensor.itemsize % 16 else tensor
