"""A server on this machine is reached directly, whatever proxy the environment names."""

import asyncio
import select
import socket

import grpc
import pytest

from mqa_client import AsyncClient, Client
from mqa_client.transport.addresses import is_local


@pytest.mark.parametrize("variable", ["https_proxy", "http_proxy", "grpc_proxy"])
def test_a_loopback_server_is_reached_without_the_proxy(server, monkeypatch, variable):
    async def info(address):
        async with AsyncClient(address, timeout=10) as client:
            return await client.info()

    port = server.address.rpartition(":")[2]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("https_proxy", "http_proxy", "grpc_proxy", "no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for host in ("127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1"):
            with Client(f"{host}:{port}", timeout=10) as client:
                assert client.info().arch == asyncio.run(info(f"{host}:{port}")).arch
        assert not select.select([proxy], [], [], 0)[0]

        with grpc.insecure_channel(server.address) as channel:  # gRPC alone does use the proxy.
            call = channel.unary_unary("/grpc.health.v1.Health/Check").future(b"")
            assert select.select([proxy], [], [], 20)[0]
            call.cancel()


@pytest.mark.parametrize(
    "address",
    [
        *("localhost", "LocalHost.:1", "mqa.localhost:1", "127.8.0.1:1", "0.0.0.0:1"),
        *("[::1]:1", "::1", "[::]:1", "[::ffff:127.0.0.1]:1", "ipv6:[::1]:1,[::1]:2"),
        *("dns:localhost:1", "unix:mqa.sock", "unix:///run/mqa.sock", "unix-abstract:mqa"),
    ],
)
def test_local_addresses(address):
    assert is_local(address)


@pytest.mark.parametrize(
    "address",
    ["mqa-0.mqa:1", "localhost.example:1", "notlocalhost:1", "192.0.2.1:1", "[2001:db8::1]:1", ""],
)
def test_other_addresses_keep_the_proxy(address):
    assert not is_local(address)
