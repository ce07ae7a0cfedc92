"""The named caches on the device. Only the call that holds the device creates or deletes one."""

import logging
import math
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from mqa_kernels import Device, InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.caches.limits import Limits
from mqa_server.caches.positions import HeldPositions
from mqa_server.caches.spec import Spec
from mqa_server.errors import CacheExists, NoSuchCache, StaleHandle, check_limit

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 128
MAX_LAYERS = 1024

_LAYER_ALIGNMENT = 16
"""Triton compiles a second binary for a pointer that is not 16-byte aligned."""


class Handle(NamedTuple):
    name: str
    epoch: int


@dataclass(frozen=True, eq=False)
class Cache:
    handle: Handle
    spec: Spec
    num_blocks: int
    padded_pool: torch.Tensor
    """uint8 `[layers, num_blocks or a few more, block_bytes]`, contiguous, each layer aligned."""
    positions: HeldPositions | None = None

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


def check_cache(name: str, spec: Spec, layers: int, num_blocks: int) -> None:
    """The checks of a new cache that do not depend on the server's limits or other caches."""
    check_int("layers", layers, 1, MAX_LAYERS)
    check_int("num_blocks", num_blocks, 1, 2**31 // spec.block_layout.block_size - 1)
    _checked_name(name)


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

    def named(self, name: str) -> Cache:
        if (cache := self._caches.get(_checked_name(name))) is None:
            raise NoSuchCache(f"no cache is named {name!r}")
        return cache

    def find(self, handle: Handle) -> Cache:
        cache = self._caches.get(_checked_name(handle.name))
        if not handle.epoch:
            raise InvalidArgument("handle.epoch is 0; it must be what CreateCache or GetCache gave")
        if cache is None or cache.handle != handle:
            fate = "is gone" if cache is None else "has been created anew"
            raise StaleHandle(
                f"the cache {handle.name!r} {fate}: it was deleted, or the server restarted, "
                "and what it held is lost"
            )
        return cache

    def check_room(self, name: str, spec: Spec, layers: int, num_blocks: int) -> None:
        check_cache(name, spec, layers, num_blocks)
        if name in self._caches:
            raise CacheExists(f"a cache is already named {name!r}")
        limits = self._limits
        check_limit("the number of caches", len(self._caches) + 1, "max_caches", limits.max_caches)
        size, used = layers * num_blocks * spec.block_layout.block_bytes, self.used_bytes()
        what = f"the sum of this cache's {size} bytes and the {used} in use"
        check_limit(what, size + used, "max_cache_bytes", limits.max_cache_bytes)

    def create(self, name: str, spec: Spec, layers: int, num_blocks: int) -> Cache:
        self.check_room(name, spec, layers, num_blocks)
        # Layers are padded with whole blocks, so that a graph can treat them all as one pool.
        block_bytes = spec.block_layout.block_bytes
        padding = -num_blocks % (_LAYER_ALIGNMENT // math.gcd(_LAYER_ALIGNMENT, block_bytes))
        shape = (layers, num_blocks + padding, block_bytes)
        pool = torch.zeros(shape, dtype=torch.uint8, device=self._device.torch_device)
        positions = HeldPositions(layers, num_blocks) if spec.holds_state else None
        cache = Cache(Handle(name, secrets.randbits(63) + 1), spec, num_blocks, pool, positions)
        self._caches = self._caches | {name: cache}
        log.info("cache created", extra={"cache": name, "bytes": cache.pool.nbytes})
        if cache.padded_slots >= 2**31:
            log.warning("a cache of 2^31 slots or more gets no graph replay", extra={"cache": name})
        return cache

    def delete(self, handle: Handle) -> None:
        name = (self.find(handle) if handle.epoch else self.named(handle.name)).handle.name
        self._caches = {other: cache for other, cache in self._caches.items() if other != name}
        log.info("cache deleted", extra={"cache": name})
        torch.cuda.empty_cache()


def _checked_name(name: str) -> str:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidArgument(
            f"name is {name[: MAX_NAME_LENGTH + 1]!r}; "
            f"it must be 1 to {MAX_NAME_LENGTH} printable characters"
        )
    return name
