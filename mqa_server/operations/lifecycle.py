"""Creating, warming and deleting caches."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from mqa_server.caches.options import CacheOptions
from mqa_server.caches.registry import Cache, Handle
from mqa_server.caches.usage import in_use
from mqa_server.engine.job import Caller, Stopwatch
from mqa_server.operations.call import Resources
from mqa_server.operations.family import CallShape
from mqa_server.operations.pipeline import Pipeline
from mqa_server.operations.warmup import check_shapes, warmup_calls


@dataclass(frozen=True, kw_only=True)
class NewCache(CacheOptions):
    warm: Sequence[CallShape] = ()
    exist_ok: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shapes(self.spec, self.warm)


def create_cache(pipeline: Pipeline, new: NewCache, caller: Caller) -> Cache:
    registry = pipeline.server.registry
    if not new.exist_ok:
        registry.check_room(new)  # So that a refusal need not wait for the device.
    with ExitStack() as until_warm:
        with pipeline.engine.hold(caller):
            existing = registry.find_like(new) if new.exist_ok else None
            cache = existing or registry.create(new)
            cache.usage.is_shared = existing is not None
            until_warm.enter_context(in_use([cache.usage]))
        try:
            warm_cache(pipeline, cache, new.warm, caller)
        except Exception:
            _take_back(pipeline, cache)
            raise
    if existing and new.idle_seconds is not None:
        cache.usage.idle_seconds = new.idle_seconds
    return cache


def warm_cache(
    pipeline: Pipeline, cache: Cache, shapes: Sequence[CallShape], caller: Caller
) -> None:
    check_shapes(cache.spec, shapes)
    with in_use([cache.usage]):
        for call in warmup_calls(cache.handle, cache.spec, shapes):
            pipeline.run(call, caller)


def delete_cache(pipeline: Pipeline, handle: Handle, caller: Caller) -> None:
    with pipeline.engine.hold(caller):
        free(pipeline.server, handle)


def free(server: Resources, handle: Handle) -> None:
    """The caller must hold the device."""
    server.registry.delete(handle)
    server.selections.forget(handle.name)


def _take_back(pipeline: Pipeline, cache: Cache) -> None:
    """Deletes a cache whose warm-up has failed, unless another caller has created it too."""
    with pipeline.engine.hold(Caller(Stopwatch()), may_queue=True):
        if not cache.usage.is_shared:
            free(pipeline.server, cache.handle)
