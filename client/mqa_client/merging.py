"""Joins the results of a context's parts into what one server would return for the whole."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mqa_client.calling import typed_errors
from mqa_client.errors import InvalidArgument
from mqa_client.outputs import on_device
from mqa_client.results import AttendResult, LatentResult, SelectAttendResult, SelectResult
from mqa_client.splitting import ContextSplit
from mqa_client.wire.tensors import Array, TensorLike, as_array, is_torch


@dataclass(frozen=True, kw_only=True)
class MergedTopK:
    indices: Array
    """int32 `[rows, k]`: positions in the whole context, ascending, then -1."""
    scores: Array
    """float32 `[rows, k]`, padded with -inf."""
    nan_count: int


@dataclass(frozen=True, kw_only=True)
class MergedAttention:
    output: Array
    """Of the parts' shape and dtype."""
    lse: Array
    """float32 `[rows, heads]`: the natural log of the denominator, sink included."""


def merge_top_k(results: Iterable[SelectResult | MergedTopK], split: ContextSplit) -> MergedTopK:
    """The exact top k of the whole context, ties to the lower position.

    Args:
        results: one for each part of `split`, in order, all with `return_scores` and the same `k`.
    """
    parts = _checked_parts(results, split, SelectResult, MergedTopK)
    scores = np.hstack(_field_of_each(parts, "scores"))
    positions = np.hstack([split.to_context(n, part.indices) for n, part in enumerate(parts)])
    k = parts[0].indices.shape[1]

    best = np.argpartition(_sort_keys(scores, positions), -k)[:, -k:]
    indices = np.take_along_axis(positions, best, axis=1).astype(np.int32)
    ascending = indices.view(np.uint32).argsort()  # Unsigned, so that -1 comes last.
    scores = np.take_along_axis(scores, np.take_along_axis(best, ascending, axis=1), axis=1)
    return MergedTopK(
        indices=_like(parts[0].indices, np.take_along_axis(indices, ascending, axis=1)),
        scores=_like(parts[0].scores, scores),
        nan_count=sum(part.nan_count for part in parts),
    )


def merge_attention(
    results: Iterable[AttendResult | LatentResult | MergedAttention],
    split: ContextSplit,
    *,
    sinks: TensorLike | None = None,
) -> MergedAttention:
    """Attention over the whole context. Windows and ALiBi do not split.

    Args:
        results: one for each part of `split`, all with `return_lse`. For sparse attention, each
            part's `indices` are its share of the merged top k, as `split.to_part` gives it.
        sinks: `[heads]`. Give them here and not to the parts, which would each count them.
    """
    parts = _checked_parts(results, split, AttendResult, LatentResult, MergedAttention)
    for n, part in enumerate(parts):
        if isinstance(part, SelectAttendResult):
            raise InvalidArgument(
                f"results[{n}] is from a call that chooses among its own part's keys; it must be "
                "from attend, with that part's share of the indices that merge_top_k gives"
            )
    outputs, lses = _field_of_each(parts, "output"), _field_of_each(parts, "lse")
    if sinks is not None:
        lses.append(_sink_logits(sinks, lses[0].shape))

    logits = np.array(lses, np.float64)
    # A finite peak keeps a row without keys from computing -inf minus -inf.
    peak = np.nan_to_num(logits.max(axis=0))
    with np.errstate(all="ignore"):
        weights = np.exp(logits - peak)
        total = weights.sum(axis=0)
        shares = (weights / np.where(total == 0, 1, total)).astype(np.float32)
        output = np.einsum("prh,prhd->rhd", shares[: len(parts)], np.array(outputs, np.float32))
        lse = peak + np.log(total)
    return MergedAttention(
        output=_like(parts[0].output, output.astype(outputs[0].dtype)),
        lse=_like(parts[0].lse, lse.astype(np.float32)),
    )


def _like(given: TensorLike, merged: Array) -> Any:
    """A torch tensor on the same device, if the first part has one."""
    return on_device(merged, given.device if is_torch(given) else None)


def _sort_keys(scores: Array, positions: Array) -> Array:
    """Integers that rise with the score and then fall with the position. Padding is lowest."""
    bits = scores.astype(np.float32).view(np.int32).astype(np.int64)
    # From sign and magnitude to two's complement, which also makes -0 equal to 0.
    ordered = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return np.where(positions < 0, np.iinfo(np.int64).min, (ordered << 32) - positions)


def _checked_parts(results: Iterable[object], split: ContextSplit, *kinds: type) -> list[Any]:
    """Refuses to merge without a part: the answer would look whole, and be wrong."""
    if not isinstance(split, ContextSplit):
        raise InvalidArgument(f"split is {split!r}; it must be a ContextSplit")
    if not isinstance(results, Iterable):
        raise InvalidArgument(f"results is of type {type(results).__name__}; it must be a list")
    parts = list(results)
    if len(parts) != split.parts:
        raise InvalidArgument(
            f"results has length {len(parts)}; it must be {split.parts}, one for each part"
        )
    for n, part in enumerate(parts):
        if not isinstance(part, kinds):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise InvalidArgument(
                f"results[{n}] is of type {type(part).__name__}; it must be {wanted}"
            ) from (part if isinstance(part, BaseException) else None)
    return parts


def _field_of_each(parts: Sequence[object], field: str) -> list[Array]:
    """A field of every part, all of one dtype and shape."""
    found = [getattr(part, field) for part in parts]
    arrays: list[Any] = [as_array(field, x) if is_torch(x) else x for x in found]
    first = arrays[0]
    for n, array in enumerate(arrays):
        if array is None:
            raise InvalidArgument(
                f"results[{n}] has no {field}; its call needs return_{field}=True"
            )
        if (array.dtype, array.shape) != (first.dtype, first.shape):
            raise InvalidArgument(
                f"results[{n}].{field} is {array.dtype} {list(array.shape)}; "
                f"it must be {first.dtype} {list(first.shape)}, as in results[0]"
            )
    return arrays


def _sink_logits(sinks: TensorLike, shape: tuple[int, ...]) -> Array:
    """A sink is one more part, with weight and no value."""
    with typed_errors():
        logits = as_array("sinks", sinks)
    if logits.shape != shape[1:]:
        raise InvalidArgument(f"sinks has shape {list(logits.shape)}; it must be [{shape[1]}]")
    logits = logits.astype(np.float32)
    if not (good := logits < np.inf).all():  # A sink of -inf is no sink.
        head = good.argmin()
        raise InvalidArgument(f"sinks[{head}] is {logits[head]}; it must be finite")
    return np.broadcast_to(logits, shape)
