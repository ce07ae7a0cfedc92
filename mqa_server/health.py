"""Whether the server is alive and ready, for HTTP probes and for gRPC's health service.

It is alive while its device works. It is ready when it is alive, warm and not draining.
"""

import logging
import threading
from collections.abc import Iterable
from typing import Literal
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from grpc_health.v1 import health, health_pb2

from mqa_client.wire import SERVICE
from mqa_server.worker import Worker

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1


class Health:
    def __init__(self, worker: Worker, hang_seconds: float) -> None:
        self.servicer = health.HealthServicer()
        self._worker = worker
        self._hang_seconds = hang_seconds
        self._phase: Literal["warming up", "ready", "draining"] = "warming up"
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="mqa-watchdog", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._worker.failure is None

    @property
    def is_ready(self) -> bool:
        return self.is_alive and self._phase == "ready"

    def set_ready(self) -> None:
        self._phase = "ready"
        self.servicer.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)

    def set_draining(self) -> None:
        self._phase = "draining"
        self.servicer.enter_graceful_shutdown()
        log.info("draining")

    def close(self) -> None:
        self._closed.set()

    def with_probes(self, metrics: WSGIApplication) -> WSGIApplication:
        """Probes use the metrics port: Kubernetes' gRPC probes speak no TLS."""

        def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            passes = {"/livez": self.is_alive, "/readyz": self.is_ready}.get(environ["PATH_INFO"])
            if passes is None:
                return metrics(environ, start_response)
            status = "200 OK" if passes else "503 Service Unavailable"
            start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
            return [f"{self._worker.failure or self._phase}\n".encode()]

        return app

    def _watch(self) -> None:
        while self.is_alive:
            if self._closed.wait(_WATCH_SECONDS):
                return
            if self._worker.busy_seconds > self._hang_seconds:
                self._worker.fail(f"a call has hung for hang_seconds, {self._hang_seconds:g}")
        self.servicer.enter_graceful_shutdown()
