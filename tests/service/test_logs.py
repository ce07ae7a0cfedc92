import grpc
import pytest

from benchmarks.processes import ServerProcess
from mqa_client import Client, InvalidArgument
from mqa_client.wire import SERVICE
from mqa_client.wire import service_pb2 as pb
from tests.service.support import index_call, wait_until

HOSTILE = 'a" status="OK %s {0}'


@pytest.fixture(scope="module")
def server():
    with ServerProcess("--device=cpu", "--log-level=debug") as server:
        yield server


def refused_get(address, name, **options):
    request = pb.GetCacheRequest(name=name).SerializeToString()
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(f"/{SERVICE}/GetCache")(request, **options)
    return refusal.value


def line_of(server, request_id):
    (line,) = [line for line in server.events("call") if line["request_id"] == request_id]
    return line


@pytest.mark.parametrize("path", ["unary", "stream", "lane"])
def test_an_error_names_its_line_in_the_log(server, path):
    with Client(server.address, lane=path == "lane") as client:
        cache = client.create_index_cache(path, layers=1, num_blocks=2)
        with cache.step(block_tables=[[0, 1]], context_lens=[3]) as step:
            source, batch = (
                (cache, {})
                if path == "unary"
                else (step, {"block_tables": None, "context_lens": None})
            )
            source.logits(**index_call(**batch))
            with pytest.raises(InvalidArgument) as refusal:
                source.logits(**index_call(layer=5, **batch))
    line = line_of(server, request_id := refusal.value.request_id)
    assert (line["operation"], line["status"]) == ("Logits", "INVALID_ARGUMENT")
    assert line["error"] == str(refusal.value)
    assert line["peer"].startswith("lane" if path == "lane" else "ipv4:127.0.0.1:")
    if path != "unary":
        assert line_of(server, request_id.removesuffix("/2") + "/1")["status"] == "OK"


@pytest.mark.parametrize(
    ("given", "kept"), [("step-7.a:b", True), (HOSTILE, False), ("x" * 65, False)]
)
def test_a_caller_may_choose_a_plain_id(server, given, kept):
    refusal = refused_get(server.address, "none", metadata=[("x-request-id", given)])
    request_id = dict(refusal.trailing_metadata())["x-request-id"]
    assert (request_id == given) == kept
    assert line_of(server, request_id)["status"] == "NOT_FOUND"


def test_a_callers_text_stays_a_field_of_a_text_line():
    with ServerProcess("--device=cpu", "--log-format=text") as server:
        wait_until(lambda: "address=" in server.log_file.read_text(), seconds=120)
        address = server.log_file.read_text().split("address='")[1].split("'")[0]
        with Client(address) as client:
            client.create_index_cache(HOSTILE, layers=1, num_blocks=1)
        refused_get(address, "a\nforged\x1b[2J")
        lines = server.log_file.read_text().splitlines()
    assert any("cache created" in line and f"cache={HOSTILE!r}" in line for line in lines)
    assert "forged" in lines[-1]
    assert all(line.isprintable() and line[:4].isdigit() for line in lines)
