"""The arguments of `Client` and `AsyncClient`."""

from pathlib import Path
from typing import Any, Generic, TypeVar

from mqa_client.access import Access, Tls
from mqa_client.calling import DEFAULT_TIMEOUT, Connection, typed_errors
from mqa_client.errors import InvalidArgument
from mqa_client.transport.base import Transport

T = TypeVar("T", bound=Transport[Any])


class Connecting(Generic[T]):
    _transport_class: type[T]

    def __init__(
        self,
        address: str = "localhost:50051",
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        lane: bool = False,
        retries: int = 3,
        token: str | None = None,
        token_file: Path | str | None = None,
        tls: Tls | None = None,
    ) -> None:
        """Connects on first use, and again whenever the connection is lost.

        Args:
            timeout: the seconds that a call may take by default, retries included.
            lane: send kernel calls through shared memory, to a server on this node that offers it.
            retries: how often to repeat a call that changes nothing, if it gets `Unavailable`.
            token: a bearer token. Without `tls` it travels in the clear.
            token_file: holds the token on its first line, and may be replaced while in use.
        """
        if type(retries) is not int or retries < 0:
            raise InvalidArgument(f"retries is {retries!r}; it must be an integer, 0 or more")
        with typed_errors():
            access = Access(token, token_file, tls)
        self._transport = self._transport_class(address, timeout, lane, retries, access)
        self._connection: Connection = self._transport
