"""Accepts connections for lanes, and bounds what they cost until they have shown a ticket."""

import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from mqa_client.wire.steps import HANDSHAKE_SECONDS, TOKEN_BYTES, hang_up, receive
from mqa_server.errors import LimitExceeded, Stopping

MAX_HANDSHAKES = 128
_ACCEPT_PAUSE_SECONDS = 0.05


class Listener:
    """Gives each connection a thread, which reads its ticket and then calls `serve`."""

    def __init__(
        self,
        listening: socket.socket,
        serve: Callable[[socket.socket, bytes], None],
        tls: Callable[[], ssl.SSLContext] | None = None,
    ) -> None:
        listening.setblocking(False)
        self._socket = listening
        self._serve = serve
        self._tls = tls
        self._lock = threading.Lock()
        self._deadlines: dict[socket.socket, float] = {}
        """Of the connections that have not yet shown a ticket, oldest first."""
        self._woken, self._wake = socket.socketpair()
        self._thread = threading.Thread(target=self._listen, name="mqa-lanes", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        hang_up(self._wake)
        self._thread.join()
        self._drop_handshakes(keep=0)
        for own in (self._socket, self._woken, self._wake):
            own.close()

    def _listen(self) -> None:
        ready = select.poll()
        for source in (self._socket, self._woken):
            ready.register(source, select.POLLIN)
        while self._woken.fileno() not in dict(ready.poll(self._drop_handshakes(MAX_HANDSHAKES))):
            try:
                peer, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):  # No one came, or they have already left.
                continue
            except OSError:  # Out of files, until a connection ends.
                time.sleep(_ACCEPT_PAUSE_SECONDS)
                continue
            with suppress(OSError, RuntimeError):  # They have left, or there is no thread for them.
                self._start(peer)

    def _start(self, peer: socket.socket) -> None:
        peer.setblocking(True)
        if self._tls is not None:
            peer = self._tls().wrap_socket(peer, server_side=True, do_handshake_on_connect=False)
        with self._lock:
            threading.Thread(target=self._admit, args=[peer], name="mqa-lane", daemon=True).start()
            self._deadlines[peer] = time.monotonic() + HANDSHAKE_SECONDS

    def _drop_handshakes(self, keep: int) -> float | None:
        """Ends the overdue ones. Returns the milliseconds until the next is due.

        When there are too many, the oldest go: refusing the newest would let idle connections
        lock every client out.
        """
        with self._lock:
            for peer, deadline in list(self._deadlines.items()):
                if len(self._deadlines) <= keep and (left := deadline - time.monotonic()) > 0:
                    return left * 1000
                del self._deadlines[peer]
                hang_up(peer)
        return None

    def _admit(self, peer: socket.socket) -> None:
        # A client may vanish at any point. Its lane then simply ends.
        with peer, suppress(OSError, LimitExceeded, Stopping):
            try:
                ticket = receive(peer, TOKEN_BYTES)  # TLS shakes hands on the first read.
            finally:
                with self._lock:
                    self._deadlines.pop(peer, None)
            self._serve(peer, ticket)
