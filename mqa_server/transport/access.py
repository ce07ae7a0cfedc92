"""Who may call: TLS for the ports, and a bearer token for every RPC but the health check."""

import hmac
import ssl
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from mqa_client.wire import OPERATIONS, SERVICE, WireError
from mqa_client.wire.credentials import Reloaded, read_authorities, read_identity, read_tokens
from mqa_server.config.settings import Config
from mqa_server.errors import Unauthenticated
from mqa_server.transport.outcomes import Outcomes

_LABELS = {f"/{SERVICE}/{name}": name for name in OPERATIONS}


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call on its headers, before any of its message is read."""

    def __init__(self, token_file: Path, outcomes: Outcomes) -> None:
        self._tokens = Reloaded(partial(read_tokens, token_file))
        self._outcomes = outcomes

    def intercept_service(
        self, continuation: Callable[..., Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        method = handler_call_details.method
        header = str(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        if self._accepts(header):
            return continuation(handler_call_details)
        if method == f"/{health.SERVICE_NAME}/Check":
            return _answering_at_once(continuation(handler_call_details))
        error = Unauthenticated(
            "the bearer token is not accepted" if header else "the server needs a bearer token"
        )

        def refuse(_: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            self._outcomes.abort(_LABELS.get(method, "other"), error, context)

        # A stream-stream handler can answer unary calls too.
        return grpc.stream_stream_rpc_method_handler(refuse)

    def _accepts(self, header: str) -> bool:
        scheme, _, offered = header.encode(errors="replace").partition(b" ")
        matches = [hmac.compare_digest(offered, token.encode()) for token in self._tokens()]
        return scheme.lower() == b"bearer" and any(matches)


def _answering_at_once(check: Any) -> Any:
    """Ignores the request: a caller without a token could hold a thread by never sending it."""
    return grpc.stream_stream_rpc_method_handler(
        lambda _, context: iter([check.unary_unary(health_pb2.HealthCheckRequest(), context)]),
        response_serializer=check.response_serializer,
    )


def tls_credentials(config: Config) -> grpc.ServerCredentials | None:
    """Changed certificate files apply to new connections, without a restart."""
    ca_file = config.tls_client_ca_file
    if config.tls_cert_file is None and config.tls_key_file is None and ca_file is None:
        return None

    def read() -> grpc.ServerCertificateConfiguration:
        identity = read_identity("tls_", config.tls_key_file, config.tls_cert_file)
        clients = None if ca_file is None else read_authorities("tls_client_ca_file", ca_file)
        return grpc.ssl_server_certificate_configuration([identity], clients)

    current = Reloaded(read)
    return grpc.dynamic_ssl_server_credentials(
        current(), current, require_client_authentication=ca_file is not None
    )


def lane_tls(config: Config) -> Callable[[], ssl.SSLContext] | None:
    """For TCP lanes, from the files that `tls_credentials` has checked and with the same rules."""
    if (cert_file := config.tls_cert_file) is None:
        return None

    def read() -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # A resumed session would skip the check of the client's certificate.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        try:
            context.load_cert_chain(cert_file, config.tls_key_file, password="")
            if config.tls_client_ca_file is not None:
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_verify_locations(config.tls_client_ca_file)
        except OSError as error:
            raise WireError(f"the TLS files cannot be loaded: {error.strerror}") from None
        return context

    return Reloaded(read)
