"""The way into a TCP lane. `test_access.py` has its TLS."""

import asyncio
import socket
import time
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import pytest

from mqa_client import AsyncClient, Client, DeadlineExceeded, InvalidArgument, Unavailable
from mqa_client.access import Access
from mqa_client.transport.addresses import host_of
from mqa_client.transport.lanes import SharedLanes, TcpLanes
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.service_pb2_grpc import MqaServiceStub
from mqa_server.transport import lanes, listener
from tests.service.support import index_call, keys_with_logits


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    with serve(lane_dir=tmp_path_factory.mktemp("l"), lane_port=0) as server:
        fill(server)
        yield server


def fill(server):
    with Client(server.address) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        cache.write(layer=0, keys=keys_with_logits(1, 2, 4), slots=range(3))


def blocking_logits(address, **settings):
    with Client(address, lane="tcp", retries=0, **settings) as client:
        return client.index_cache("index").logits(**index_call()).logits.tolist()


def async_logits(address, **settings):
    async def call():
        async with AsyncClient(address, lane="tcp", retries=0, **settings) as client:
            cache = await client.index_cache("index")
            return (await cache.logits(**index_call())).logits.tolist()

    return asyncio.run(call())


both_clients = pytest.mark.parametrize("logits", [blocking_logits, async_logits])


def offer_of(server, request=TcpLanes.request):
    with grpc.insecure_channel(server.address) as channel:
        return MqaServiceStub(channel).OpenLane(request)


def enter(server, ticket):
    offer = pb.OpenLaneResponse(port=server.lane_port, token=ticket)
    return TcpLanes(server.address, Access(None, None, None)).enter(offer)[1]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.lane_port), timeout=20)


@both_clients
@pytest.mark.parametrize("address", ["127.0.0.1:{}", "ipv4:127.0.0.1:{}", "dns:///127.0.0.1:{}"])
def test_the_lane_is_on_the_host_of_the_grpc_address(server, logits, address):
    assert logits(address.format(server.address.split(":")[1])) == [[1, 2, 4]]


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("mqa-0.mqa.models.svc:50051", "mqa-0.mqa.models.svc"),
        ("dns://resolver.test:53/pod.test:1", "pod.test"),
        ("ipv6:[::1]:1,[::2]:1", "::1"),
        ("pod.test", "pod.test"),
    ],
)
def test_every_form_of_address_gives_its_host(address, host):
    assert host_of(address) == host


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize("spelling", ["tcp", "TCP"])
def test_a_tcp_lane_to_a_unix_socket_is_refused_at_once(kind, spelling):
    with pytest.raises(InvalidArgument, match="lane is 'tcp', but address is 'unix:mqa'"):
        kind("unix:mqa", lane=spelling)


def test_whatever_is_true_or_false_still_chooses_shared_memory_or_none():
    for lane in (1, np.True_):
        assert isinstance(Client(lane=lane)._transport._lanes, SharedLanes)
    for lane in (0, None, "", np.False_):
        assert Client(lane=lane)._transport._lanes is None


@both_clients
def test_a_server_with_no_lane_port_says_so_and_an_older_one_is_told_apart(
    server, serve, logits, monkeypatch
):
    with serve() as plain:
        fill(plain)
        assert plain.lane_port is None
        with pytest.raises(InvalidArgument, match="start it with --lane-port"):
            logits(plain.address)

        offer = lanes.Lanes.offer  # An older server does not see the request's fields.
        monkeypatch.setattr(lanes.Lanes, "offer", lambda self, _: offer(self, pb.OpenLaneRequest()))
        for older in (plain, server):
            with pytest.raises(InvalidArgument, match="too old"):
                logits(older.address)


def test_a_port_in_use_is_refused_by_name(server, serve):
    with pytest.raises(OSError, match=f"lane_port is {server.lane_port}: Address already in use"):
        serve(lane_port=server.lane_port)


@both_clients
def test_a_port_that_refuses_is_named_and_a_silent_one_meets_the_deadline(
    server, logits, monkeypatch
):
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        port = other.getsockname()[1]
        monkeypatch.setattr(lanes.Lanes, "offer", lambda *_: {"port": port, "token": bytes(32)})
        with pytest.raises(Unavailable, match=f"the lane's port, {port} of 127.0.0.1"):
            logits(server.address)
        other.listen()
        with pytest.raises(DeadlineExceeded):
            logits(server.address, timeout=0.2)


def test_a_ticket_works_once_in_time_and_for_its_own_kind_of_lane(server, monkeypatch):
    used, shared = offer_of(server).token, offer_of(server, SharedLanes.request).token
    with enter(server, used) as peer:
        assert peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert peer.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    monkeypatch.setattr(lanes, "HANDSHAKE_SECONDS", 0)
    for ticket in (used, shared, offer_of(server).token, bytes(32)):
        with pytest.raises(Unavailable, match="did not take the ticket"):
            enter(server, ticket)


def test_the_whole_handshake_has_one_deadline_and_an_admitted_lane_has_none(server, monkeypatch):
    monkeypatch.setattr(listener, "HANDSHAKE_SECONDS", 0.4)
    ticket = offer_of(server).token
    with enter(server, offer_of(server).token) as admitted, connect(server) as slow:
        with suppress(ConnectionError):
            for byte in ticket:
                slow.send(bytes([byte]))
                time.sleep(0.1)
            assert not slow.recv(1)
        admitted.sendall(bytes(4))
        assert admitted.recv(1)


def test_silent_connections_are_bounded_and_lock_no_one_out(server, monkeypatch):
    monkeypatch.setattr(listener, "MAX_HANDSHAKES", 4)
    monkeypatch.setattr(listener, "HANDSHAKE_SECONDS", 60)
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(20)]
        assert not any(peer.recv(1) for peer in silent[:16])
        assert blocking_logits(server.address) == [[1, 2, 4]]
