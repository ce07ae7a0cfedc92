"""The named caches on the device. Only the call that has the device creates or deletes one."""

import logging
import secrets
from dataclasses import dataclass

import torch

from mqa_client.wire import service_pb2 as pb
from mqa_kernels import Device, InvalidArgument
from mqa_kernels.checks import check_int
from mqa_server.errors import CacheExists, NoSuchCache, StaleHandle, check_limit
from mqa_server.specs import Spec

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 128
MAX_LAYERS = 1024


@dataclass(frozen=True, eq=False)
class Cache:
    name: str
    epoch: int
    spec: Spec
    pool: torch.Tensor
    """uint8 `[layers, num_blocks, block_bytes]`"""

    @property
    def layers(self) -> int:
        return self.pool.shape[0]

    @property
    def num_blocks(self) -> int:
        return self.pool.shape[1]

    @property
    def num_slots(self) -> int:
        return self.num_blocks * self.spec.layout.block_size

    @property
    def handle(self) -> pb.CacheHandle:
        return pb.CacheHandle(name=self.name, epoch=self.epoch)

    def check_layer(self, layer: int) -> int:
        return check_int("layer", layer, 0, self.layers - 1)

    def blocks(self, layer: int) -> torch.Tensor:
        return self.pool[self.check_layer(layer)]


class Registry:
    def __init__(self, device: Device, max_bytes: int, max_caches: int) -> None:
        self._device = device
        self._max_bytes = max_bytes
        self._max_caches = max_caches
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

    def find(self, handle: pb.CacheHandle) -> Cache:
        cache = self._caches.get(_checked_name(handle.name))
        if not handle.epoch:
            raise InvalidArgument("handle.epoch is 0; it must be what CreateCache or GetCache gave")
        if cache is None or cache.epoch != handle.epoch:
            fate = "is gone" if cache is None else "has been created anew"
            raise StaleHandle(
                f"the cache {handle.name!r} {fate}: it was deleted, or the server restarted, "
                "and what it held is lost"
            )
        return cache

    def check_room(self, name: str, spec: Spec, layers: int, num_blocks: int) -> None:
        check_int("layers", layers, 1, MAX_LAYERS)
        check_int("num_blocks", num_blocks, 1, 2**31 // spec.layout.block_size - 1)
        if _checked_name(name) in self._caches:
            raise CacheExists(f"a cache is already named {name!r}")
        check_limit("the number of caches", len(self._caches) + 1, "max_caches", self._max_caches)
        size, used = layers * num_blocks * spec.layout.block_bytes, self.used_bytes()
        what = f"this cache's {size} bytes and the {used} in use"
        check_limit(f"the sum of {what}", size + used, "max_cache_bytes", self._max_bytes)

    def create(self, name: str, spec: Spec, layers: int, num_blocks: int) -> Cache:
        self.check_room(name, spec, layers, num_blocks)
        # Every layer starts equally aligned, so that all share one compiled kernel.
        layer_bytes = num_blocks * spec.layout.block_bytes
        shape = (layers, -(-layer_bytes // 256) * 256)
        memory = torch.zeros(shape, dtype=torch.uint8, device=self._device.torch_device)
        pool = memory[:, :layer_bytes].view(layers, num_blocks, -1)
        cache = Cache(name, secrets.randbits(63) + 1, spec, pool)
        self._caches = self._caches | {name: cache}
        log.info("cache created", extra={"cache": name, "bytes": pool.nbytes})
        return cache

    def delete(self, handle: pb.CacheHandle) -> None:
        name = (self.find(handle) if handle.epoch else self.named(handle.name)).name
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
