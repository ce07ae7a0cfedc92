"""Tokens and certificates, as both ends read them from files. No error quotes a secret."""

import logging
import re
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from mqa_client.wire import WireError

log = logging.getLogger(__name__)

T = TypeVar("T")

_TOKEN = re.compile(r"[!-~]{16,4096}")
_FRESH_SECONDS = 1.0


class Reloaded(Generic[T]):
    """Rereads files that may be replaced while in use, such as those of a Kubernetes Secret.

    The first read must succeed. After that, a bad file leaves the last good value in force.
    """

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._value, self._read_at = read(), time.monotonic()
        self._last_error = ""

    def __call__(self) -> T:
        if (now := time.monotonic()) > self._read_at + _FRESH_SECONDS:
            self._read_at = now
            try:
                self._value, self._last_error = self._read(), ""
            except WireError as error:
                if str(error) != self._last_error:
                    log.warning("keeping the last good credentials: %s", error)
                self._last_error = str(error)
        return self._value


def check_token(name: str, token: object) -> str:
    if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise WireError(f"{name} must be 16 to 4096 printable ASCII characters, with no spaces")
    return token


def read_tokens(path: Path | str) -> list[str]:
    """One to a line, and at least one."""
    text = _read("token_file", path).decode("utf-8-sig", errors="replace")
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    tokens = [check_token(f"line {number} of token_file", line) for number, line in lines if line]
    if not tokens:
        raise WireError("token_file holds no token")
    return tokens


def read_authorities(name: str, path: Path | str) -> bytes:
    pem = _read(name, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError:
        raise WireError(f"{name} holds no PEM certificate") from None
    return pem


def read_identity(
    prefix: str, key_file: Path | str | None, cert_file: Path | str | None
) -> tuple[bytes, bytes]:
    """A private key and its certificate chain. gRPC would take bad ones, and fail every call."""
    names = f"{prefix}cert_file and {prefix}key_file"
    if key_file is None or cert_file is None:
        raise WireError(f"{names} must be given together")
    pair = _read(f"{prefix}key_file", key_file), _read(f"{prefix}cert_file", cert_file)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert_file, key_file, password="")
    except OSError:
        raise WireError(f"{names} must be a PEM certificate and its unencrypted key") from None
    return pair


def _read(name: str, path: Path | str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:  # The path is left out: it may be a secret, given by mistake.
        raise WireError(f"{name} cannot be read: {error.strerror}") from None
