"""Allocates and copies many megabytes without holding the GIL, for which other calls would wait."""

import mmap
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from mqa_client.wire.tensors import Array

Buffer: TypeAlias = bytes | memoryview

SMALL_BYTES = 256 << 10
"""Up to here, a copy costs less than giving up the GIL, or than one more system call."""
_MAPPED_BYTES = 4 << 20
_BYTES_PER_THREAD = 2 << 20
_THREADS = min(4, os.cpu_count() or 1)


def allocate(size: int) -> Array:
    """uint8. Freeing a mapping gives up the GIL, which freeing NumPy's own memory does not."""
    if size < _MAPPED_BYTES:
        return np.empty(size, np.uint8)
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only some systems have huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def copy_bytes(target: Array, source: Array) -> None:
    """Between flat uint8 arrays. One thread alone is slower than the GPU's bus."""
    count = min(_THREADS, len(source) // _BYTES_PER_THREAD)
    if count < 2 or np.may_share_memory(target, source):
        target[:] = source  # This costs nothing if the bytes already lie there.
        return
    ours, *others = zip(np.array_split(target, count), np.array_split(source, count), strict=True)
    # A pool's threads would not survive a fork.
    threads = [threading.Thread(target=np.copyto, args=pair) for pair in others]
    for thread in threads:
        thread.start()
    np.copyto(*ours)
    for thread in threads:
        thread.join()


def regrouped(parts: Iterable[Buffer], size: int) -> Iterator[list[memoryview]]:
    """The same bytes, uncopied, in groups of `size`. Only the last may be shorter."""
    group: list[memoryview] = []
    room = size
    for part in parts:
        view = memoryview(part)
        while view:
            group.append(view[:room])
            view, room = view[room:], room - len(group[-1])
            if not room:
                yield group
                group, room = [], size
    if group:
        yield group
