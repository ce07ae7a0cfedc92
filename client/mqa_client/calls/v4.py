"""A whole attention layer of DeepSeek V4."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mqa_client.calling import Call, flattening, typed_errors
from mqa_client.calls.kernel import call_kernel
from mqa_client.calls.latent import OUTPUT
from mqa_client.errors import InvalidArgument, MqaError
from mqa_client.handles import Resident, Source, Step
from mqa_client.results import Backend, CompressorCacheSpec, SelectAttendResult
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import Array, TensorLike, as_array, decode_tensor, is_torch, to_torch


@dataclass(frozen=True, kw_only=True)
class Compressor:
    """One compressor of one layer. Its width is `head_dim`, or twice that at ratio 4."""

    cache: Resident
    """Gets the entries: a latent cache of 512 values, or for an `Indexer` an index cache."""
    state: Resident
    """A compressor cache, which gives the ratio."""
    layer: int
    """In both of them."""
    kv: TensorLike
    """float `[rows, width]`"""
    gates: TensorLike
    norm_weight: TensorLike
    """`[head_dim]`"""
    ape: TensorLike | None = None
    """`[ratio, width]`. The client adds it to the gates. None if they include it."""


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Chooses the entries that each row attends to."""

    compressor: Compressor
    q: TensorLike
    """float `[rows, index heads, 128]`, before its rotation."""
    weights: TensorLike
    """float `[rows, index heads]`"""
    k: int
    hadamard: bool = False
    """Mixes its queries and keys after their rotation, as SGLang does."""


def _v4_attend(
    self: Source, *, timeout: float | None = None, **arguments: Any
) -> Call[SelectAttendResult]:
    reply, fields = yield from call_kernel(self, pb.V4AttendRequest, OUTPUT, arguments, timeout)
    return SelectAttendResult(**fields, nan_count=reply.nan_count)


@flattening(_v4_attend)
def v4_attend(
    self: Source,
    *,
    layer: int,
    q: TensorLike,
    keys: TensorLike,
    norm_weight: TensorLike,
    frequencies: TensorLike,
    sinks: TensorLike | None = None,
    compressor: Compressor | None = None,
    indexer: Indexer | None = None,
    indices: TensorLike | None = None,
    window: int = 128,
    softmax_scale: float = 512**-0.5,
    norm_eps: float = 1e-6,
    block_tables: TensorLike | None = None,
    context_lens: TensorLike | None = None,
    cu_seqlens_q: TensorLike | None = None,
    slots: TensorLike | None = None,
    entry_tables: TensorLike | None = None,
    state_ids: TensorLike | None = None,
    return_lse: bool = False,
    return_indices: bool = False,
    split_kv: int | None = None,
    backend: Backend | None = None,
    out: TensorLike | None = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """From a layer's projections to its attention's output. This cache holds the window.

    Each row is a new token. Its `q` `[rows, heads, 512]` and key `[rows, 512]` are normed and
    rotated, the key is stored, and the compressors store the entry that it completes. One softmax
    covers the window and the entries, and the output is rotated back.

    Args:
        norm_weight: `[512]`, of the keys.
        frequencies: `[32]`, the layer's RoPE: the angle of each pair at position 1.
        norm_eps: of every norm, the compressors' too: the model's `rms_norm_eps`.
        compressor: None in a layer of ratio 0.
        indexer, indices: either chooses among the entries. By default a row sees all of them.
        entry_tables: like `block_tables`, for the caches of the entries and of the index.
        state_ids: `[batch]`, each sequence's block in the compressor caches.
    """
    arguments = dict(locals())
    del arguments["self"], arguments["compressor"], arguments["indexer"]

    def positions(rows: int) -> Array:
        if isinstance(self, Step):
            return _positions_in(self, rows)
        return _positions(context_lens, cu_seqlens_q, rows)

    with typed_errors():
        arguments["norm_weight"] = _float32("norm_weight", norm_weight)
        if compressor is not None:
            arguments |= _flat(compressor, "entries", "entry", positions)
        if indexer is not None:
            if not isinstance(indexer, Indexer):
                raise InvalidArgument(
                    f"indexer is a {type(indexer).__name__}; it must be an Indexer"
                )
            arguments |= _flat(indexer.compressor, "index", "index", positions)
            arguments.update(
                index_q=indexer.q, weights=indexer.weights, k=indexer.k, hadamard=indexer.hadamard
            )
    return arguments


def _flat(
    given: Compressor, cache: str, prefix: str, positions: Callable[[int], Array]
) -> dict[str, Any]:
    if not isinstance(given, Compressor):
        raise InvalidArgument(f"compressor is a {type(given).__name__}; it must be a Compressor")
    kv, gates = given.kv, given.gates
    if given.ape is not None:
        # The sum must keep float32's precision, and the server takes one dtype for both.
        kv, gates = _float32(f"{prefix}_kv", kv), _float32(f"{prefix}_gates", gates)
        spec = given.state.info.spec if isinstance(given.state, Resident) else None
        if isinstance(spec, CompressorCacheSpec) and gates.ndim == 2:  # Or the call is refused.
            gates = _with_ape(gates, given.ape, spec.ratio, positions(len(gates)))
    return {
        cache: given.cache,
        f"{cache}_layer": given.layer,
        f"{prefix}_state": given.state,
        f"{prefix}_state_layer": given.layer,
        f"{prefix}_kv": kv,
        f"{prefix}_gates": gates,
        f"{prefix}_norm_weight": _float32(f"{prefix}_norm_weight", given.norm_weight),
    }


def _with_ape(gates: Any, ape: TensorLike, ratio: int, positions: Array) -> Any:
    ape = ape.detach() if is_torch(ape) else as_array("ape", ape)
    if tuple(ape.shape) != (wanted := (ratio, gates.shape[1])):
        raise InvalidArgument(f"ape has shape {list(ape.shape)}; it must be {list(wanted)}")
    rows = _float32("ape", ape[positions % ratio])
    if not is_torch(gates):
        return gates + as_array("ape", rows)
    return gates + (rows if is_torch(rows) else to_torch(rows)).to(gates.device)


def _float32(name: str, value: TensorLike) -> Any:
    if is_torch(value):
        return value.detach().float()
    return as_array(name, value).astype(np.float32, copy=False)


def _positions_in(step: Step, rows: int) -> Array:
    if (found := step._known.get(key := ("positions", rows))) is None:
        if (message := step._connection.step) is None:
            raise MqaError("the step has ended")
        given = {
            field.name: decode_tensor(field.name, x) for field, x in message.batch.ListFields()
        }
        found = _positions(given.get("context_lens"), given.get("cu_seqlens_q"), rows)
        step._known[key] = found
    positions: Array = found
    return positions


def _positions(context_lens: TensorLike, cu_seqlens_q: TensorLike, rows: int) -> Array:
    """Of each row. Those of padding mean nothing, nor do any of a batch that the server refuses."""
    positions, row = np.zeros(rows, np.int64), np.arange(rows)
    lens = as_array("context_lens", [] if context_lens is None else context_lens)
    if lens.dtype.kind not in "iu" or not lens.size:
        return positions
    lens = lens.astype(np.int64)
    if cu_seqlens_q is None:
        if lens.ndim == 2 and lens.size == rows:
            return lens.ravel() - 1
        stops = np.arange(1, lens.size + 1) * (rows // lens.size)
    else:
        stops = as_array("cu_seqlens_q", cu_seqlens_q).ravel()[1:].astype(np.int64)
    if len(stops) == lens.size:
        # A sequence's last row, the one before its stop, is at its length less one.
        sequences = stops.searchsorted(row, "right").clip(max=len(stops) - 1)
        positions = (lens.ravel() - stops)[sequences] + row
    return positions
