"""Creating, warming and deleting caches."""

from collections.abc import Sequence
from typing import NamedTuple

from mqa_server.caches.registry import Cache, Handle
from mqa_server.caches.spec import Spec
from mqa_server.engine.job import Caller, Stopwatch
from mqa_server.operations.family import CallShape
from mqa_server.operations.pipeline import Pipeline
from mqa_server.operations.warmup import check_shapes, warmup_calls


class NewCache(NamedTuple):
    name: str
    spec: Spec
    layers: int
    num_blocks: int
    warm: Sequence[CallShape] = ()


def create_cache(pipeline: Pipeline, new: NewCache, caller: Caller) -> Cache:
    """A cache whose warm-up fails is deleted again."""
    registry, wanted = pipeline.server.registry, (new.name, new.spec, new.layers, new.num_blocks)
    check_shapes(new.spec, new.warm)
    registry.check_room(*wanted)  # So that a refusal need not wait for the device.
    with pipeline.engine.hold(caller):
        cache = registry.create(*wanted)
    try:
        warm_cache(pipeline, cache, new.warm, caller)
    except Exception:
        with pipeline.engine.hold(Caller(Stopwatch()), may_queue=True):
            registry.delete(cache.handle)
        raise
    return cache


def warm_cache(
    pipeline: Pipeline, cache: Cache, shapes: Sequence[CallShape], caller: Caller
) -> None:
    check_shapes(cache.spec, shapes)
    for call in warmup_calls(cache.handle, cache.spec, shapes):
        pipeline.run(call, caller)


def delete_cache(pipeline: Pipeline, handle: Handle, caller: Caller) -> None:
    with pipeline.engine.hold(caller):
        pipeline.server.registry.delete(handle)
        pipeline.server.selections.forget(handle.name)
