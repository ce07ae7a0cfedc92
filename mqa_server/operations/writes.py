"""Storing new tokens, in a call of its own or before a kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.enums import decode_enum
from mqa_kernels import Backend, InvalidArgument, Rows, Slots, write_index_keys, write_kv
from mqa_kernels.attention.write import check_kv
from mqa_kernels.conformance import WriteVariant
from mqa_kernels.indexer.write import check_index_keys
from mqa_server.fields import optional_field, required, slots_array, tensor_field
from mqa_server.operations.common import Host, Job, KernelCall, Source, parse_source
from mqa_server.operations.prepared import Prepared, Tensors
from mqa_server.specs import IndexSpec
from mqa_server.trust import Question

Write: TypeAlias = Callable[[Any, Slots, Tensors], None]


def checked_write(
    host: Host,
    source: Source,
    slots: Slots,
    tensors: Tensors,
    requested: Backend | None,
    k_descale: float,
    v_descale: float,
) -> tuple[Write, tuple[Question, ...]]:
    """Checks the keys and values among `tensors`.

    Returns the function that stores them, and what must be settled before it may run.
    """
    spec, keys = source.spec, required(tensors, "keys")
    variant = partial(WriteVariant, layout=spec.layout, placement=source.placement, keys=keys.dtype)
    if isinstance(spec, IndexSpec):
        if "values" in tensors or (k_descale, v_descale) != (1, 1):
            raise InvalidArgument("values and descales are for KV caches; this is an index cache")
        check_index_keys(spec.layout, keys, len(slots))
        backend, unsettled = host.trust.choose(variant(key_scales=spec.key_scales), requested)
        store_keys = partial(write_index_keys, key_scales=spec.key_scales, backend=backend)
        return lambda cache, slots, new: store_keys(cache, new["keys"], slots), unsettled
    values = required(tensors, "values")
    check_kv(spec.layout, keys, values, len(slots), k_descale, v_descale)
    backend, unsettled = host.trust.choose(variant(values=values.dtype), requested)
    store = partial(write_kv, k_descale=k_descale, v_descale=v_descale, backend=backend)
    return lambda cache, slots, new: store(cache, new["keys"], new["values"], slots), unsettled


def with_append(
    prepared: Prepared, call: KernelCall, k_descale: float = 1.0, v_descale: float = 1.0
) -> Prepared:
    """Makes a call store its keys and values first.

    The write has a choice of its own, so that appending never changes the kernel's back end.
    """
    host, step, capacity, then = call.host, call.step, call.source.cache.num_slots, prepared.run
    slots = step.remember(
        "slots", capacity, lambda: Slots(slots_array(step.slots), capacity, host.device)
    )
    store, unsettled = checked_write(
        host, call.source, slots, call.tensors, call.requested_backend, k_descale, v_descale
    )

    def run(
        cache: Any, plan: Any, slots: Any, tensors: Tensors, pause: Callable[[], None]
    ) -> dict[str, torch.Tensor]:
        store(cache, slots, tensors)
        return then(cache, plan, slots, tensors, pause)

    block_size = call.source.spec.layout.block_size
    unread = step.remember(
        "unread", (len(call.rows), block_size), lambda: count_unread(slots, call.rows, block_size)
    )
    unsettled += prepared.unsettled
    return replace(prepared, slots=slots, run=run, unread_slots=unread, unsettled=unsettled)


def count_unread(slots: Slots, rows: Rows, block_size: int) -> int:
    """How many slots lie in no sequence, or past the end of their sequence's last row."""
    is_live = rows.ends > 0
    sequences, last = rows.sequences[is_live], rows.ends[is_live] - 1
    # Nearly always, a new token is the last key of its own row.
    own = rows.block_tables[sequences, last // block_size] * block_size + last % block_size
    others = np.setdiff1d(slots.host[slots.host >= 0], own, assume_unique=True)
    if not others.size:
        return 0
    lengths = np.zeros(len(rows.block_tables), np.int64)
    np.maximum.at(lengths, sequences, last + 1)
    used = lengths[:, None] - np.arange(rows.block_tables.shape[1]) * block_size
    blocks, filled = rows.block_tables[used > 0], used[used > 0]
    wanted, places = np.unique(others // block_size, return_inverse=True)
    most_filled, is_wanted = np.zeros(len(wanted), np.int64), np.isin(blocks, wanted)
    np.maximum.at(most_filled, wanted.searchsorted(blocks[is_wanted]), filled[is_wanted])
    return int((others % block_size >= most_filled[places]).sum())


def write(host: Host, request: pb.WriteRequest) -> tuple[Job, pb.WriteResponse]:
    source, tokens = parse_source(host, pb.CacheSource(resident=request.cache)), request.tokens
    slots = Slots(slots_array(optional_field(tokens, "slots")), source.cache.num_slots, host.device)
    tensors = {
        name: tensor_field(tokens, name) for name in ("keys", "values") if tokens.HasField(name)
    }
    descales = (optional_field(request, name, 1.0) for name in ("k_descale", "v_descale"))
    requested = decode_enum("backend", pb.Backend, request.backend)
    store, unsettled = checked_write(host, source, slots, tensors, requested, *descales)

    def run(*sent: torch.Tensor, pause: Callable[[], None]) -> None:
        store(source.cache, slots, dict(zip(tensors, sent, strict=True)))

    return Job(run, list(tensors.values()), request.cache.handle, unsettled), pb.WriteResponse()
