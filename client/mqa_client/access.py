"""A client's bearer token and TLS settings."""

import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc

from mqa_client.errors import InvalidArgument
from mqa_client.wire.credentials import (
    Reloaded,
    check_token,
    read_authorities,
    read_identity,
    read_tokens,
)


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Files are PEM, and are read when the client is made."""

    ca_file: Path | str | None = None
    """The CAs that may sign the server's certificate. The default is the public CAs."""
    cert_file: Path | str | None = None
    key_file: Path | str | None = None
    """This client's certificate and key, for mutual TLS."""
    server_name: str | None = None
    """The name to expect in the server's certificate, if it is not the address's host."""


class Access:
    def __init__(self, token: str | None, token_file: Path | str | None, tls: Tls | None) -> None:
        self._tokens: Callable[[], list[str]] = list
        if token is not None and token_file is not None:
            raise InvalidArgument("token and token_file are both set; give one")
        if token is not None:
            self._tokens = [check_token("token", token)].copy
        if token_file is not None:
            self._tokens = Reloaded(partial(read_tokens, token_file))
        if not isinstance(tls, Tls | None):
            raise InvalidArgument(f"tls is a {type(tls).__name__}; it must be a Tls, or None")
        self.credentials = tls and _credentials(tls)
        self._tls = tls
        self.server_name = name = tls.server_name if tls else None
        self.channel_options = [("grpc.ssl_target_name_override", name)] if name else []

    def metadata(self) -> tuple[tuple[str, str], ...] | None:
        tokens = self._tokens()
        return (("authorization", f"Bearer {tokens[0]}"),) if tokens else None

    def lane_tls(self) -> ssl.SSLContext | None:
        """For a TCP lane: the same CAs and the same certificate as for gRPC."""
        if (tls := self._tls) is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if ca_file := tls.ca_file or os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
            context.load_verify_locations(ca_file)
        else:
            context.load_default_certs()
        if tls.cert_file is not None:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
        return context


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    authorities = None if tls.ca_file is None else read_authorities("ca_file", tls.ca_file)
    if tls.cert_file is None and tls.key_file is None:
        return grpc.ssl_channel_credentials(authorities)
    return grpc.ssl_channel_credentials(
        authorities, *read_identity("", tls.key_file, tls.cert_file)
    )
