"""Storing new tokens, in a call of its own or before a kernel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch

from mqa_client.wire import service_pb2 as pb
from mqa_kernels import Backend, InvalidArgument, Slots, write_index_keys, write_kv
from mqa_kernels.attention.write import check_kv
from mqa_kernels.indexer.write import check_index_keys
from mqa_server.fields import optional_field, required, slots_array, tensor_field
from mqa_server.operations.common import Host, Job, Source, parse_source
from mqa_server.operations.prepared import Prepared, Step, Tensors
from mqa_server.specs import IndexSpec, Spec

Write: TypeAlias = Callable[[Any, Slots, Tensors], None]


def checked_write(
    spec: Spec,
    slots: Slots,
    tensors: Tensors,
    k_descale: float = 1.0,
    v_descale: float = 1.0,
    backend: Backend | None = None,
) -> Write:
    """Checks the keys and values among `tensors`, and returns the function that stores them."""
    keys = required(tensors, "keys")
    if isinstance(spec, IndexSpec):
        if "values" in tensors or (k_descale, v_descale) != (1, 1):
            raise InvalidArgument("values and descales are for KV caches; this is an index cache")
        check_index_keys(spec.layout, keys, len(slots))
        store_keys = partial(write_index_keys, key_scales=spec.key_scales, backend=backend)
        return lambda cache, slots, new: store_keys(cache, new["keys"], slots)
    check_kv(spec.layout, keys, required(tensors, "values"), len(slots), k_descale, v_descale)
    store = partial(write_kv, k_descale=k_descale, v_descale=v_descale, backend=backend)
    return lambda cache, slots, new: store(cache, new["keys"], new["values"], slots)


def with_append(
    call: Prepared,
    host: Host,
    step: Step,
    source: Source,
    k_descale: float = 1.0,
    v_descale: float = 1.0,
) -> Prepared:
    """Makes a call store its keys and values first."""
    capacity, then = source.cache.num_slots, call.run
    slots = step.remember(
        "slots", capacity, lambda: Slots(slots_array(step.slots), capacity, host.device)
    )
    store = checked_write(source.spec, slots, call.tensors, k_descale, v_descale, call.plan.backend)

    def run(
        cache: Any, plan: Any, slots: Any, tensors: Tensors, pause: Callable[[], None]
    ) -> dict[str, torch.Tensor]:
        store(cache, slots, tensors)
        return then(cache, plan, slots, tensors, pause)

    return replace(call, slots=slots, run=run)


def write(host: Host, request: pb.WriteRequest) -> tuple[Job, pb.WriteResponse]:
    source, tokens = parse_source(host, pb.CacheSource(resident=request.cache)), request.tokens
    slots = Slots(slots_array(optional_field(tokens, "slots")), source.cache.num_slots, host.device)
    tensors = {
        name: tensor_field(tokens, name) for name in ("keys", "values") if tokens.HasField(name)
    }
    descales = (optional_field(request, name, 1.0) for name in ("k_descale", "v_descale"))
    store = checked_write(source.spec, slots, tensors, *descales)

    def run(*sent: torch.Tensor, pause: Callable[[], None]) -> None:
        store(source.cache, slots, dict(zip(tensors, sent, strict=True)))

    return Job(run, list(tensors.values()), request.cache.handle), pb.WriteResponse()
