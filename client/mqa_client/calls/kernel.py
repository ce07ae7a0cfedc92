"""Builds and sends a kernel call of any family. This runs for every layer, so it must be fast."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from mqa_client.calling import Call, Rpc
from mqa_client.errors import InvalidArgument
from mqa_client.handles import Resident, Source
from mqa_client.messages import build, enum_name, padded_tables
from mqa_client.outputs import MainResult, device_for, fill, on_device
from mqa_client.results import Timings
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.steps import layer_tensor_owners, other_caches
from mqa_client.wire.tensors import as_array, fill_tensor

_BATCH = frozenset(pb.Batch.DESCRIPTOR.fields_by_name)


def call_kernel(
    source: Source,
    kind: type[Any],
    main: MainResult,
    arguments: Mapping[str, Any],
    timeout: float | None,
) -> Call[tuple[Any, dict[str, Any]]]:
    """Returns the reply, and the fields of its result that are tensors or common to all."""
    given = {name: value for name, value in arguments.items() if value is not None}
    layer, slots, out = given.pop("layer", None), given.pop("slots", None), given.pop("out", None)
    tensors = {
        name: given.pop(name) for name in given.keys() & layer_tensor_owners(kind.DESCRIPTOR)
    }
    batch = {name: given.pop(name) for name in given.keys() & _BATCH}
    others = {
        name: (given.pop(name, None), given.pop(f"{name}_layer", None))
        for name in other_caches(kind.DESCRIPTOR)
    }
    is_hashable = all(type(value) in (int, float, bool, str) for value in given.values())
    encode: Callable[..., bytes] = _cached_options if is_hashable else _options
    request = kind.FromString(encode(kind, **given))

    source._fill_source(request.cache, layer)
    for name, (cache, its_layer) in others.items():
        if cache is not None:
            getattr(request, name).CopyFrom(_other_layer(name, cache, its_layer))
    for name in batch.keys() & {"block_tables", "entry_tables"}:
        batch[name] = padded_tables(batch[name])
    for name, value in batch.items():
        fill_tensor(getattr(request.batch, name), as_array(name, value))
    if slots is not None:
        fill_tensor(request.append.slots, as_array("slots", slots))
    arrays = {name: as_array(name, value) for name, value in tensors.items()}
    if out is not None and "q" in arrays:
        main.check(out, arrays["q"])
    device = device_for(source._connection.tensors, tensors.get("q"))
    reply, results = yield Rpc(request, timeout, arrays)

    for name, array in results.items():
        is_main = out is not None and name == main.name
        results[name] = fill(out, array) if is_main else on_device(array, device)
    ran, took = reply.execution, reply.timings
    return reply, results | {
        "backend": enum_name(pb.Backend, ran.backend),
        "schedule": enum_name(pb.Schedule, ran.schedule),
        "split_kv": ran.split_kv,
        "timings": Timings(
            validate=took.validate,
            queue=took.queue,
            copy_in=took.copy_in,
            kernel=took.kernel,
            copy_out=took.copy_out,
        ),
    }


def _other_layer(name: str, cache: object, layer: Any) -> pb.CacheLayer:
    if not isinstance(cache, Resident):
        raise InvalidArgument(f"{name} is {cache!r}; it must be a cache on the server")
    try:
        return cache._layer(layer)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name}_{error}") from None


def _options(
    kind: type[Any],
    split_kv: object = None,
    schedule: object = None,
    backend: object = None,
    **rest: object,
) -> bytes:
    """A request with no cache and no tensors."""
    if split_kv is not None and isinstance(schedule, str) and schedule == "balanced":
        raise InvalidArgument(
            f"split_kv is {split_kv!r}; it cannot be set with the balanced (VarCtx) schedule"
        )
    execution = build(pb.Execution, split_kv=split_kv, schedule=schedule, backend=backend)
    return bytes(build(kind, execution=execution, **rest).SerializeToString())


_cached_options = lru_cache(256, typed=True)(_options)
