"""Sorts caches into the groups that share block ids, and makes each group's tables."""

from collections.abc import Mapping
from typing import Any

from mqa_client.calls.blocks import AsyncCache
from mqa_client.errors import InvalidArgument
from mqa_client.handles import Resident
from mqa_client.results import CompressorCacheSpec, IndexCacheSpec
from mqa_client.sequences.checks import integer, not_one_of
from mqa_client.sequences.paged import EntryTables, PagedTables, WindowTables
from mqa_client.sequences.state import StateTables
from mqa_client.sequences.tables import Tables


def group_caches(
    caches: tuple[Any, ...], windows: Any, ratios: Any, speculative_tokens: int | None
) -> list[Tables]:
    _check_caches(caches)
    states = [cache for cache in caches if isinstance(cache.info.spec, CompressorCacheSpec)]
    paged = [cache for cache in caches if cache not in states]
    ratios = _by_cache("ratios", ratios, paged)
    _check_ratios(ratios, states)
    of_tokens = [cache for cache in paged if cache not in ratios]
    if not of_tokens:
        raise InvalidArgument(f"caches is {list(caches)}; at least one must hold tokens")
    attended = [cache for cache in of_tokens if not isinstance(cache.info.spec, IndexCacheSpec)]
    windows = _by_cache("windows", windows, attended)
    speculative_tokens = _speculative_tokens(speculative_tokens, states)

    groups: list[Tables] = []
    for window in dict.fromkeys(map(windows.get, of_tokens)):
        group = [cache for cache in of_tokens if windows.get(cache) == window]
        size = _block_tokens(group, ratios)
        if window is None:
            groups.append(PagedTables(group, size))
        else:
            groups.append(WindowTables(group, size, window, speculative_tokens))
    if ratios:
        groups.append(EntryTables([*ratios], _block_tokens([*ratios], ratios)))
    if states:
        groups.append(StateTables(states))
    return groups


def _check_caches(caches: tuple[Any, ...]) -> None:
    if not caches:
        raise InvalidArgument("caches is empty; it must have at least one cache")
    seen = set()
    for n, cache in enumerate(caches):
        if not isinstance(cache, Resident):
            raise InvalidArgument(f"caches[{n}] is {cache!r}; it must be a cache on the server")
        if isinstance(cache, AsyncCache) != isinstance(caches[0], AsyncCache):
            raise InvalidArgument(
                f"caches[{n}] is {cache!r} and caches[0] is {caches[0]!r}; "
                "they must all be blocking or all be async"
            )
        if (identity := (cache.info.name, cache.info.epoch)) in seen:
            raise InvalidArgument(f"caches[{n}] is {cache!r} again; each cache may appear once")
        seen.add(identity)


def _by_cache(name: str, given: object, allowed: list[Any]) -> dict[Any, int]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{name} is {given!r}; it must map caches to integers")
    for cache in given:
        if cache not in allowed:
            raise not_one_of(f"a key of {name}", cache, allowed)
    return {cache: integer(f"{name}[{cache!r}]", value, 1) for cache, value in given.items()}


def _check_ratios(ratios: dict[Any, int], states: list[Any]) -> None:
    given, compressed = set(ratios.values()), {state.info.spec.ratio for state in states}
    if given != compressed:
        raise InvalidArgument(
            f"ratios has {sorted(given)}; "
            f"it must have the ratios of the compressor caches, {sorted(compressed)}"
        )


def _speculative_tokens(given: int | None, states: list[Any]) -> int:
    of_states = [state.info.spec.speculative_tokens for state in states]
    if given is None:
        return min(of_states, default=0)
    return integer("speculative_tokens", given, 0, *sorted(of_states)[:1])


def _block_tokens(group: list[Any], ratios: dict[Any, int]) -> int:
    """How many tokens a block covers."""
    sizes: list[int] = [cache.info.spec.block_size * ratios.get(cache, 1) for cache in group]
    for cache, size in zip(group, sizes, strict=True):
        if size != sizes[0]:
            raise InvalidArgument(
                f"a block of {cache!r} covers {size} tokens; it must cover {sizes[0]}, "
                f"as the cache shares block ids with {group[0]!r}"
            )
    return sizes[0]
