"""What the FP8 and FP4 logits functions share: planning, and filling the caller's buffer."""

import torch

from mqa_kernels.aiter.arguments import check_output, leading
from mqa_kernels.indexer.cache import IndexCache
from mqa_kernels.indexer.logits import mqa_logits
from mqa_kernels.indexer.plan import plan_logits
from mqa_kernels.planning.rows import Rows


def score(
    q: torch.Tensor,
    weights: torch.Tensor,
    cache: IndexCache,
    rows: Rows,
    width: int,
    out: torch.Tensor,
    *,
    clean: bool,
    q_scales: torch.Tensor | None = None,
    split_kv: int | None = None,
) -> None:
    """Fills the first `width` columns of `out`. Without `split_kv`, the schedule is balanced."""
    check_output("out", out, (len(rows), "width"), [torch.float32], q.device)
    out = leading("out", out, width, dim=1)
    plan = plan_logits(
        cache,
        rows,
        heads=q.shape[1],
        width=width,
        split_kv=split_kv,
        schedule="legacy" if split_kv else "balanced",
    )
    # The kernel takes rows any distance apart, but not columns.
    target = out if out[:1].is_contiguous() else out.contiguous()
    mqa_logits(q, weights, cache, plan, q_scales=q_scales, out=target, clean=clean)
    if target is not out:
        out.copy_(target)
