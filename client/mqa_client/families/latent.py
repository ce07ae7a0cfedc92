"""Latent caches: how they are made, and which calls they have."""

import os
import secrets
from collections.abc import Iterable

from mqa_client.calling import Call, Connected, awaitable, blocking, typed_errors
from mqa_client.calls import latent, server, v4
from mqa_client.calls.blocks import AsyncCache, Cache
from mqa_client.handles import Family, Resident, Step, returning, step_method
from mqa_client.messages import padded_tables
from mqa_client.overlap import BlockingStep
from mqa_client.results import CacheInfo, CallShape, LatentCacheSpec, LatentFormat
from mqa_client.steps import awaitable_in_step, blocking_in_step
from mqa_client.transport.forks import LOCK
from mqa_client.wire.tensors import TensorLike, as_array, fill_tensor

FAMILY = Family(LatentCacheSpec, dtype_field="dtype", converts_layouts=False)


def create_latent_cache(
    client: Connected,
    name: str,
    *,
    layers: int,
    num_blocks: int,
    block_size: int = 64,
    format: LatentFormat = "bfloat16",
    kv_descale: TensorLike | None = None,
    warm: Iterable[CallShape] = (),
    exist_ok: bool = False,
    idle_seconds: float | None = None,
    timeout: float | None = None,
) -> Call[CacheInfo]:
    """Allocates a cache for latent attention, with `num_blocks` zeroed blocks in each layer.

    Args:
        format: a token has 576 values in "bfloat16", "fp8_e4m3fn", "fp8_e4m3fnuz" and "fp8_656".
            It has DeepSeek V4's 512 in "bfloat16_512", "fp8_584" and "fp8_584_fnuz".
        kv_descale: for "fp8_e4m3fn" and "fp8_e4m3fnuz", a number or one for each layer. The cache
            remembers it.
        exist_ok: if a cache has this name and matches, return it with its contents.
        idle_seconds: the server frees the cache once no call has used it for this long.
    """
    spec = FAMILY.message(format=format, block_size=block_size)
    descales = {"kv_descale": kv_descale}
    return server.create_cache(
        FAMILY, name, spec, layers, num_blocks, warm, exist_ok, idle_seconds, timeout, descales
    )


def latent_cache(client: Connected, name: str, *, timeout: float | None = None) -> Call[CacheInfo]:
    """The latent cache that has this name now."""
    return server.get_cache(FAMILY, name, timeout)


class _LatentStep(Step):
    """It has an id, under which the server keeps its last selection."""

    def __init__(
        self,
        cache: Resident,
        *,
        block_tables: TensorLike,
        context_lens: TensorLike | None = None,
        cu_seqlens_q: TensorLike | None = None,
        row_sequences: TensorLike | None = None,
        row_starts: TensorLike | None = None,
        row_ends: TensorLike | None = None,
        slots: TensorLike | None = None,
        entry_tables: TensorLike | None = None,
        state_ids: TensorLike | None = None,
    ) -> None:
        super().__init__(
            cache,
            block_tables=block_tables,
            context_lens=context_lens,
            cu_seqlens_q=cu_seqlens_q,
            row_sequences=row_sequences,
            row_starts=row_starts,
            row_ends=row_ends,
            slots=slots,
        )
        step = self._connection.step
        assert step is not None
        with typed_errors():
            for name, value in (
                ("entry_tables", padded_tables(entry_tables)),
                ("state_ids", state_ids),
            ):
                if value is not None:
                    fill_tensor(getattr(step.batch, name), as_array(name, value))
        step.id = secrets.randbits(63) + 1
        # Going on from a step that has ended lets the server free that one's selection.
        with LOCK:
            pid, series = cache._ended_series.pop() if cache._ended_series else (0, 0)
        step.series = series if pid == os.getpid() else step.id
        self._series = os.getpid(), step.series

    def __exit__(self, *_: object) -> None:
        if self._connection.step is not None:
            self._cache._ended_series.append(self._series)
        super().__exit__()


class LatentStep(_LatentStep, BlockingStep):
    attend = blocking_in_step(latent.attend)
    select_attend = blocking_in_step(latent.select_attend)
    v4_attend = blocking_in_step(v4.v4_attend)


class LatentCache(Cache):
    _family = FAMILY
    step = step_method(LatentStep)
    write = blocking(latent.write)
    attend = blocking(latent.attend)
    select_attend = blocking(latent.select_attend)
    v4_attend = blocking(v4.v4_attend)


class Methods:
    create_latent_cache = blocking(returning(LatentCache, create_latent_cache))
    latent_cache = blocking(returning(LatentCache, latent_cache))


class AsyncLatentStep(_LatentStep):
    attend = awaitable_in_step(latent.attend)
    select_attend = awaitable_in_step(latent.select_attend)
    v4_attend = awaitable_in_step(v4.v4_attend)


class AsyncLatentCache(AsyncCache):
    _family = FAMILY
    step = step_method(AsyncLatentStep)
    write = awaitable(latent.write)
    attend = awaitable(latent.attend)
    select_attend = awaitable(latent.select_attend)
    v4_attend = awaitable(v4.v4_attend)


class AsyncMethods:
    create_latent_cache = awaitable(returning(AsyncLatentCache, create_latent_cache))
    latent_cache = awaitable(returning(AsyncLatentCache, latent_cache))
