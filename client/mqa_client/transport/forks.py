"""Gives a forked process connections of its own, or a clear error where gRPC cannot.

gRPC survives a fork only if no thread is inside it. Otherwise the child may crash, hang or take
its parent's events. So idle channels are closed before a fork, and each process reconnects.
"""

import ctypes
import gc
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from mqa_client.errors import MqaError

LOCK = threading.RLock()
"""Guards the state of every transport, and is held across a fork."""
TRANSPORTS: WeakSet[Any] = WeakSet()
_POLLERS = {("grpc._server", "_serve"), ("grpc._cython.cygrpc", "_poll_wrapper")}
"""What the threads of a gRPC server and of `grpc.aio` run."""
_SHUTDOWN_SECONDS = 1.0
_used_since_fork = _busy_at_fork = _broken = False


def before_opening_channel() -> None:
    global _used_since_fork
    if _broken:
        raise MqaError(
            "gRPC cannot work in this process: it was forked while its parent had an AsyncClient "
            "open, a call in flight or a gRPC server running. Fork before those start, or use "
            "multiprocessing's 'spawn' or 'forkserver' start method"
        )
    _used_since_fork = True


def _has_poller() -> bool:
    targets = (getattr(thread, "_target", None) for thread in threading.enumerate())
    names = ((getattr(x, "__module__", ""), getattr(x, "__name__", "")) for x in targets)
    return not _POLLERS.isdisjoint(names)


def _grpc_has_threads() -> bool:
    with suppress(OSError):  # A thread ended while we looked, so look again.
        names = [name.read_bytes() for name in Path("/proc/self/task").glob("*/comm")]
        return any(name.startswith((b"grpc_", b"event_engine", b"lifeguard")) for name in names)
    return True


def _before_fork() -> None:
    global _busy_at_fork, _used_since_fork
    LOCK.acquire()
    _busy_at_fork = True  # Python forks even if this function raises.
    still_open = [transport for transport in TRANSPORTS if not transport.close_idle_channel()]
    if _used_since_fork and not still_open and _has_poller():
        gc.collect()  # `grpc.aio` polls until its last call is freed, and calls lie in cycles.
    _busy_at_fork = bool(still_open) or _has_poller()
    if _used_since_fork and not _busy_at_fork:
        # After its last channel, gRPC shuts down in the background, holding a lock that a child
        # would wait on for ever. If another library keeps it running, its own fork support applies.
        _used_since_fork, deadline = False, time.monotonic() + _SHUTDOWN_SECONDS
        while _grpc_has_threads() and time.monotonic() < deadline:
            time.sleep(0.001)


def _in_child() -> None:
    global _broken
    _broken |= _busy_at_fork
    LOCK.release()
    # Freeing these, even at exit, would cancel the parent's calls or unregister its sockets from
    # an event loop that both processes share. An extra reference keeps them for good.
    inherited = [transport.disown() for transport in TRANSPORTS]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=LOCK.release, after_in_child=_in_child)
