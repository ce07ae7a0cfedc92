"""A real server whose every answer is checked against what the contract promises of any input."""

from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import grpc
import torch

from mqa_client.wire import SERVICE
from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import TensorCodec, decode
from tests.service.fuzzing.links import PATIENCE, raw_link
from tests.service.fuzzing.seeds import BLOCKS, DESCALES, LAYERS, SPECS, seed_requests

REFUSALS = {
    "INVALID_ARGUMENT",
    "RESOURCE_EXHAUSTED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "FAILED_PRECONDITION",
    "CANCELLED",  # A fence's id was abandoned.
    "DEADLINE_EXCEEDED",  # A stream's message had a timeout.
    "UNBOUND",
}
READERS = {"GetServerInfo", "GetCache", "ListCaches", "WarmCache", "ExportBlocks", "OpenLane"}
MOST_CHANGED = {pb.SelectAttendResponse: 2, pb.V4AttendResponse: 5}
"""How many caches a call may change, if more than one."""
STATUSES = {code.value[0]: code.name for code in grpc.StatusCode}
_COMPARED_BYTES = 1 << 16


class Outcome(NamedTuple):
    status: str
    message: str = ""
    results: dict | None = None
    """The shape and bytes of each tensor in the reply."""
    changed: dict | None = None
    """What the caches that the call changed now hold."""


class Victim:
    """It reads the caches' memory, and puts it back after each call: RPCs would be too slow."""

    def __init__(self, channel, registries):
        self._channel = channel
        caches = []
        for name, spec in SPECS.items():
            request = pb.CreateCacheRequest(
                name=name, spec=spec, layers=LAYERS, num_blocks=BLOCKS, descales=DESCALES.get(name)
            )
            reply = self._method("CreateCache")(request.SerializeToString())
            caches.append(pb.CreateCacheResponse.FromString(reply).cache)
        self.seeds = seed_requests(caches)
        (self._registry,) = registries
        self._caches = {cache.handle.name: cache for cache in self._registry.all()}
        dice = torch.Generator().manual_seed(0)
        self._pools = {
            n: c.pool.random_(64, generator=dice).clone() for n, c in self._caches.items()
        }
        self._pristine = self._contents()
        self._trust_states()

    def call(self, name, data):
        answer = self._method(name)
        try:
            reply = answer(data, timeout=PATIENCE)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:  # The server hangs.
                raise
            return self._judged(Outcome(error.code().name, error.details()))
        kind = getattr(pb, f"{name}Response")
        has_attachment = "attachment" in kind.DESCRIPTOR.fields_by_name
        parsed = decode(kind, reply) if has_attachment else (kind.FromString(reply), TensorCodec())
        outcome = self._judged_success(*parsed)
        assert not (name in READERS and outcome.changed)
        assert all(cache.encode() in data for cache in outcome.changed)
        return outcome

    @contextmanager
    def link(self, path):
        with raw_link(self._channel, path) as link:
            yield link
        assert path != "stream" or not list(link.replies)

    def send(self, link, data):
        return self.outcome_of(link.exchange(data), link)

    def outcome_of(self, data, link):
        response, codec = decode(pb.RunStepsResponse, data)
        is_attached = codec.memory is not None  # Even on a lane, if it is too large for that.
        return self._step_outcome(response, codec if is_attached else link.codec or codec)

    def call_bound(self, link):
        if (response := link.call_bound()) is not None:
            return self._step_outcome(response, None)
        results = bytes(link.memory[wire.RESULTS_AT : wire.RESULTS_AT + _COMPARED_BYTES])
        return self._judged(Outcome("OK", results={"all": results}))

    def _method(self, name):
        return self._channel.unary_unary(f"/{SERVICE}/{name}")

    def _step_outcome(self, response, codec):
        if response.HasField("failure"):
            return self._judged(Outcome(STATUSES[response.failure.code], response.failure.message))
        kind = response.WhichOneof("outcome")
        if kind == "unbound":
            return self._judged(Outcome("UNBOUND", "send it as a message"))
        if kind == "bound_reply":
            return self._judged(Outcome("OK"))
        return self._judged_success(getattr(response, kind), codec)

    def _judged_success(self, reply, codec):
        found = {f.name: codec.take(x) for f, x in reply.ListFields() if isinstance(x, pb.Tensor)}
        results = {name: (array.shape, array.tobytes()) for name, array in found.items()}
        outcome = self._judged(Outcome("OK", results=results))
        assert len(outcome.changed) <= MOST_CHANGED.get(type(reply), 1)
        return outcome

    def _contents(self):
        return {cache.handle.name: cache.pool.numpy().tobytes() for cache in self._registry.all()}

    def _trust_states(self):
        """As if they had been imported, so that a V4 step may start at any position."""
        for cache, layer in product(self._caches.values(), range(LAYERS)):
            if cache.positions is not None:
                cache.positions.imported(layer, range(BLOCKS), ())

    def _judged(self, outcome):
        before, after = self._pristine, self._contents()
        changed = {n: after.get(n) for n in before | after if before.get(n) != after.get(n)}
        self._registry._caches = self._caches
        for name in changed.keys() & self._caches.keys():
            self._caches[name].pool.copy_(self._pools[name])
        self._trust_states()

        if outcome.status != "OK":
            assert outcome.status in REFUSALS, outcome
            assert outcome.message
            assert not list(changed), outcome
        return outcome._replace(changed=changed)
