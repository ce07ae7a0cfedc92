"""What dense and sparse calls share: their results, and the checks of their queries."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mqa_kernels.checks import FLOAT_DTYPES, check_same_device, check_tensor, check_type
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.formats.floats import FP8_BY_DTYPE
from mqa_kernels.formats.latent_layout import VALUE_DIM, LatentLayout
from mqa_kernels.latent.scoring import LatentScoring
from mqa_kernels.operators import join_scalar, split_scalar
from mqa_kernels.softmax.results import output_dtype


class Results(NamedTuple):
    """Contiguous tensors to fill. All but the first are float32 `[rows, heads]`."""

    output: torch.Tensor
    lse: torch.Tensor
    key_lse: torch.Tensor | None = None
    """FlashMLA's log-sum-exp: without the sink, and +inf for a row with no key."""
    peaks: torch.Tensor | None = None
    """The largest score, or -inf. A sparse call that asks for it is not split."""

    @classmethod
    def for_queries(cls, q: torch.Tensor, out: torch.Tensor | None = None) -> "Results":
        check_type("q", q, torch.Tensor)
        if out is None:
            out = q.new_empty((*q.shape[:2], VALUE_DIM), dtype=output_dtype(q))
        return cls(out, q.new_empty(q.shape[:2], dtype=torch.float32))


class PackedTables(NamedTuple):
    """Block tables laid end to end, for a plan that was made without any."""

    entries: torch.Tensor
    offsets: torch.Tensor
    """`[sequences]`, or more: where each table starts."""


def check_latent_queries(
    q: torch.Tensor, rows: int | str, heads: int | str, layout: LatentLayout
) -> None:
    is_half = layout.token.dtype == torch.float16  # Other queries could overflow as float16.
    dtypes = (torch.float16,) if is_half else (*FLOAT_DTYPES, *FP8_BY_DTYPE)
    check_tensor("q", q, (rows, heads, layout.head_dim), dtypes)


def checked_scoring(
    q: torch.Tensor, scoring: LatentScoring, results: Results, device: torch.device
) -> LatentScoring:
    """Checks all but the keys of a call. Returns the scoring as the kernels take it."""
    out = results.output
    scoring.check(q.shape[1])
    check_same_device(device, q=q, out=out, **vars(scoring))
    check_tensor("out", out, (*q.shape[:2], VALUE_DIM), FLOAT_DTYPES)
    if not out.is_contiguous():
        raise InvalidArgument(f"out has strides {out.stride()}; it must be contiguous")
    return scoring if scoring.sinks is None else replace(scoring, sinks=scoring.sinks.contiguous())


def scoring_operands(scoring: LatentScoring) -> tuple[Any, ...]:
    return (
        scoring.sinks,
        *split_scalar(scoring.softmax_scale),
        *split_scalar(scoring.q_descale),
        *split_scalar(scoring.kv_descale),
    )


def scoring_from(sinks: torch.Tensor | None, *scalars: Any) -> LatentScoring:
    softmax_scale, q_descale, kv_descale = map(join_scalar, scalars[::2], scalars[1::2])
    return LatentScoring(
        softmax_scale=softmax_scale, sinks=sinks, q_descale=q_descale, kv_descale=kv_descale
    )
