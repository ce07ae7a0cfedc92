"""The indexer's calls."""

from typing import Required, TypedDict, Unpack

import numpy as np

from mqa_client.calling import Call
from mqa_client.calls.blocks import write_tokens
from mqa_client.calls.kernel import call_kernel
from mqa_client.handles import Resident, Source
from mqa_client.outputs import MainResult
from mqa_client.results import Backend, LogitsResult, Schedule, SelectResult, Timings
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import TensorLike


class IndexerArguments(TypedDict, total=False):
    """What `logits` and `select` both take. With R rows, B sequences and H heads:"""

    layer: int
    """Of a cache on the server."""
    q: Required[TensorLike]
    """`[R, H, head_dim]`: float, to be quantised, or FP8. FP4 is uint8 `[R, H, head_dim / 2]`."""
    weights: Required[TensorLike]
    """float `[R, H]`, with any softmax scale folded in."""
    q_scales: TensorLike | None
    """For FP4 queries, uint8 `[R, H, 4]`. For FP8 queries, optionally, float32 `[R, H]`."""
    block_tables: TensorLike | None
    """`[B, max_blocks]`"""
    context_lens: TensorLike | None
    """`[B]`, counting the new tokens, or `[B, R / B]` for each row's end."""
    cu_seqlens_q: TensorLike | None
    """`[B + 1]`, if the sequences do not all have R / B rows."""
    row_sequences: TensorLike | None
    """`[R]`. With `row_starts` and `row_ends`, in place of `context_lens`: a range to each row."""
    row_starts: TensorLike | None
    row_ends: TensorLike | None
    keys: TensorLike | None
    """With `slots`: keys to write first."""
    key_scales: TensorLike | None
    """For `keys` that are already quantised, as in `write`."""
    slots: TensorLike | None
    split_kv: int | None
    """Split each row's keys this many ways. Refused with the balanced schedule."""
    schedule: Schedule | None
    backend: Backend | None
    out: TensorLike | None
    """An array or tensor to hold the logits or the indices."""


def write(
    self: Resident,
    *,
    layer: int,
    keys: TensorLike,
    slots: TensorLike,
    key_scales: TensorLike | None = None,
    backend: Backend | None = None,
    timeout: float | None = None,
) -> Call[Timings]:
    """Quantises float `keys` `[tokens, head_dim]` into `slots` `[tokens]`. Slot -1 is skipped.

    Keys that are already quantised are stored as they are. FP8 has float32 `key_scales` `[tokens]`.
    FP4 is uint8 `[tokens, head_dim / 2]`, and has uint8 `key_scales` `[tokens, 4]`.
    """
    tokens = {"keys": keys, "key_scales": key_scales}
    return (yield from write_tokens(self, layer, slots, tokens, timeout, backend=backend))


def logits(
    self: Source,
    *,
    width: int | None = None,
    timeout: float | None = None,
    **arguments: Unpack[IndexerArguments],
) -> Call[LogitsResult]:
    """`logits[r, j] = Σ_h weights[r, h] · relu(q[r, h] · key[j])`. See `IndexerArguments`.

    The result has `width` columns: by default those of `out`, or up to the longest row's end.
    """
    if width is None and (shape := getattr(arguments.get("out"), "shape", ())):
        width = shape[-1]
    main = MainResult("logits", lambda q: (np.float32, (*q.shape[:1], width)))
    _, fields = yield from call_kernel(
        self, pb.LogitsRequest, main, _check_names(arguments) | {"width": width}, timeout
    )
    return LogitsResult(**fields)


def select(
    self: Source,
    *,
    k: int,
    return_scores: bool = False,
    return_slots: bool = False,
    timeout: float | None = None,
    **arguments: Unpack[IndexerArguments],
) -> Call[SelectResult]:
    """The exact top `k` of each row's logits, ties to the lower index. See `IndexerArguments`."""
    options = {"k": k, "return_scores": return_scores, "return_slots": return_slots}
    main = MainResult("indices", lambda q: (np.int32, (*q.shape[:1], k)))
    reply, fields = yield from call_kernel(
        self, pb.SelectRequest, main, _check_names(arguments) | options, timeout
    )
    return SelectResult(**fields, nan_count=reply.nan_count)


def _check_names(arguments: IndexerArguments) -> dict[str, object]:
    if unknown := arguments.keys() - IndexerArguments.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return dict(arguments)
