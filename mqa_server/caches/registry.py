"""The named caches on the device. Only the call that holds the device creates or deletes one."""

import logging
import math
import secrets
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any, NamedTuple

import torch

from mqa_kernels import Device, InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.caches.limits import Limits
from mqa_server.caches.options import CacheOptions, checked_name
from mqa_server.caches.positions import HeldPositions
from mqa_server.caches.spec import Spec
from mqa_server.caches.usage import Usage
from mqa_server.errors import CacheExists, NoSuchCache, StaleHandle, check_limit

log = logging.getLogger(__name__)

_LAYER_ALIGNMENT = 16
"""Triton compiles a second binary for a pointer that is not 16-byte aligned."""


class Handle(NamedTuple):
    name: str
    epoch: int


@dataclass(frozen=True, eq=False)
class Cache:
    handle: Handle
    options: CacheOptions
    usage: Usage
    padded_pool: torch.Tensor
    """uint8 `[layers, num_blocks or a few more, block_bytes]`, contiguous, each layer aligned."""
    positions: HeldPositions | None = None

    @property
    def spec(self) -> Spec:
        return self.options.spec

    @property
    def num_blocks(self) -> int:
        return self.options.num_blocks

    @property
    def pool(self) -> torch.Tensor:
        return self.padded_pool[:, : self.num_blocks]

    @property
    def layers(self) -> int:
        return self.padded_pool.shape[0]

    @property
    def layer_size(self) -> tuple[int, int]:
        """The blocks and the slots from one layer to the next."""
        blocks = self.padded_pool.shape[1]
        return blocks, blocks * self.spec.block_layout.block_size

    @cached_property
    def padded_slots(self) -> int:
        """The slots of all layers together, padding included."""
        return self.layers * self.layer_size[1]

    def check_layer(self, layer: int) -> int:
        return check_int("layer", layer, 0, self.layers - 1)

    def blocks(self, layer: int) -> torch.Tensor:
        return self.padded_pool[self.check_layer(layer), : self.num_blocks]


class Layer(NamedTuple):
    cache: Cache
    number: int

    def wrapped(self) -> Any:
        """As the kernels take it."""
        return self.cache.spec.wrap(self.cache.blocks(self.number))


class Registry:
    def __init__(self, device: Device, limits: Limits) -> None:
        self._device = device
        self._limits = limits
        # Replaced whole, never changed, so that other threads can read it without a lock.
        self._caches: dict[str, Cache] = {}

    def all(self) -> list[Cache]:
        return [cache for _, cache in sorted(self._caches.items())]

    def used_bytes(self, kind: str | None = None) -> int:
        return sum(c.pool.nbytes for c in self._caches.values() if kind in (None, c.spec.kind))

    def look_up(self, handle: Handle) -> Cache:
        """Like `find`, but an epoch of 0 means whichever cache has the name."""
        if handle.epoch:
            return self.find(handle)
        if (cache := self._caches.get(checked_name(handle.name))) is None:
            raise NoSuchCache(f"no cache is named {handle.name!r}")
        cache.usage.last_call = monotonic()
        return cache

    def find(self, handle: Handle) -> Cache:
        """This counts as a use of the cache. It runs for every layer, so it must be fast."""
        cache = self._caches.get(handle.name)
        if cache is not None and cache.handle == handle:
            cache.usage.last_call = monotonic()
            return cache
        checked_name(handle.name)
        if not handle.epoch:
            raise InvalidArgument("handle.epoch is 0; it must be what CreateCache or GetCache gave")
        fate = "is gone" if cache is None else "has been created anew"
        raise StaleHandle(
            f"the cache {handle.name!r} {fate}: it was deleted, its idle_seconds ran out, or the "
            "server restarted, and what it held is lost"
        )

    def find_like(self, wanted: CacheOptions) -> Cache | None:
        """The cache of that name, if there is one. It must match. This counts as a use of it."""
        if (cache := self._caches.get(wanted.name)) is not None:
            if difference := cache.options.difference_from(wanted):
                raise CacheExists(f"a cache is already named {wanted.name!r}, and its {difference}")
            cache.usage.last_call = monotonic()
        return cache

    def check_room(self, new: CacheOptions) -> None:
        if new.name in self._caches:
            raise CacheExists(f"a cache is already named {new.name!r}")
        limits = self._limits
        check_limit("the number of caches", len(self._caches) + 1, "max_caches", limits.max_caches)
        size = new.layers * new.num_blocks * new.spec.block_layout.block_bytes
        used = self.used_bytes()
        what = f"the sum of this cache's {size} bytes and the {used} in use"
        check_limit(what, size + used, "max_cache_bytes", limits.max_cache_bytes)

    def create(self, new: CacheOptions) -> Cache:
        self.check_room(new)
        name, spec, layers, num_blocks = new.name, new.spec, new.layers, new.num_blocks
        # Layers are padded with whole blocks, so that a graph can treat them all as one pool.
        block_bytes = spec.block_layout.block_bytes
        padding = -num_blocks % (_LAYER_ALIGNMENT // math.gcd(_LAYER_ALIGNMENT, block_bytes))
        shape = (layers, num_blocks + padding, block_bytes)
        pool = torch.zeros(shape, dtype=torch.uint8, device=self._device.torch_device)
        positions = HeldPositions(layers, num_blocks) if spec.holds_state else None
        handle = Handle(name, secrets.randbits(63) + 1)
        cache = Cache(handle, new, Usage(new.idle_seconds), pool, positions)
        self._caches = self._caches | {name: cache}
        log.info("cache created", extra={"cache": name, "bytes": cache.pool.nbytes})
        if cache.padded_slots >= 2**31:
            log.warning("a cache of 2^31 slots or more gets no graph replay", extra={"cache": name})
        return cache

    def delete(self, handle: Handle) -> None:
        name = self.look_up(handle).handle.name
        self._caches = {other: cache for other, cache in self._caches.items() if other != name}
        log.info("cache deleted", extra={"cache": name})
        torch.cuda.empty_cache()
