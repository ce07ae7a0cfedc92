import asyncio
import json
import queue
import tempfile
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from typer.testing import CliRunner

from benchmarks.processes import ServerProcess
from mqa_client import AsyncClient, Client, InvalidArgument, Tls, Unauthenticated, Unavailable
from mqa_client.access import Access
from mqa_client.transport.lanes import TcpLanes
from mqa_client.wire import OPERATIONS, SERVICE, credentials
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.service_pb2_grpc import MqaServiceStub
from mqa_client.wire.steps import frame, frame_size, receive
from mqa_server.cli import app
from tests.service.support import index_call, keys_with_logits, metric, page, probe

TOKEN, SECOND, WRONG = "first-0123456789abcdef", "second-0123456789abcdef", "wrong-0123456789abcdef"
LAYER = index_call(block_tables=None, context_lens=None)
REQUESTS = "mqa_requests_total"
BATCH = {"block_tables": [[0, 1]], "context_lens": [3]}


def issue(folder):
    """A new authority, and what it vouches for, as files."""
    folder.mkdir(exist_ok=True)
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1", "pod.test"), authority.issue_cert("client")
    contents = {
        "ca": authority.cert_pem.bytes(),
        "cert": server.cert_chain_pems[0].bytes(),
        "key": server.private_key_pem.bytes(),
        "client_cert": client.cert_chain_pems[0].bytes(),
        "client_key": client.private_key_pem.bytes(),
        "tokens": f"{TOKEN}\r\n\r\n {SECOND}\n".encode(),
    }
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    return SimpleNamespace(**{name: folder / name for name in contents})


def mutual(files, **changes):
    own = {"ca_file": files.ca, "cert_file": files.client_cert, "key_file": files.client_key}
    return Tls(**own | changes)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return issue(tmp_path_factory.mktemp("secrets"))


@pytest.fixture(scope="module")
def guarded(files):
    """A process with every guard on, which logs all that it can."""
    flags = {
        "token-file": files.tokens,
        "tls-cert-file": files.cert,
        "tls-key-file": files.key,
        "tls-client-ca-file": files.ca,
        "log-level": "debug",
        "device": "cpu",
    }
    with ServerProcess(*(f"--{name}={value}" for name, value in flags.items())) as server:
        with Client(server.address, token=TOKEN, tls=mutual(files)) as client:
            cache = client.create_index_cache("index", layers=1, num_blocks=2)
            cache.write(layer=0, keys=keys_with_logits(1, 2, 4), slots=[0, 1, 2])
        yield server


@pytest.fixture
def channel(guarded, files):
    pems = (path.read_bytes() for path in (files.ca, files.client_key, files.client_cert))
    with grpc.secure_channel(guarded.address, grpc.ssl_channel_credentials(*pems)) as channel:
        yield channel


@pytest.fixture
def fresh_reads(monkeypatch):
    monkeypatch.setattr(credentials, "_FRESH_SECONDS", 0)


@pytest.mark.parametrize("lane", [False, True, "tcp"])
def test_every_path_serves_a_client_with_credentials(guarded, files, lane):
    with Client(guarded.address, lane=lane, token_file=files.tokens, tls=mutual(files)) as client:
        cache = client.index_cache("index")
        with cache.step(**BATCH) as step:
            results = [cache.logits(**index_call()), *(step.logits(**LAYER) for _ in range(3))]

    async def awaited():
        tls = mutual(files, server_name="pod.test")
        async with AsyncClient(guarded.address, lane=lane, token=SECOND, tls=tls) as client:
            cache = await client.index_cache("index")
            with cache.step(**BATCH) as step:
                layers = [await step.logits(**LAYER) for _ in range(3)]
                return [await cache.logits(**index_call()), *layers]

    results += asyncio.run(awaited())
    assert [result.logits.tolist() for result in results] == [[[1, 2, 4]]] * 8


@pytest.mark.parametrize(
    "header", [None, TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", f"Bearer {WRONG}", "Bearer "]
)
def test_every_rpc_needs_the_token(channel, header):
    metadata = header and [("authorization", header)]
    methods = [f"/{SERVICE}/{name}" for name in OPERATIONS]
    for method in [*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
        call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=20)
        with pytest.raises(grpc.RpcError):
            next(call)
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED


def test_probes_need_no_token(guarded, channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=20)
    assert reply.status == reply.SERVING
    assert probe(guarded, "livez") == probe(guarded, "readyz") == (200, "ready")


def test_a_stranger_cannot_keep_a_thread_by_sending_nothing(channel):
    never = queue.SimpleQueue()
    check, watch = (
        channel.stream_stream(f"/grpc.health.v1.Health/{name}")(iter(never.get, None), timeout=20)
        for name in ("Check", "Watch")
    )
    assert len(list(check)) == 1
    assert watch.code() == grpc.StatusCode.UNAUTHENTICATED
    never.put(None), never.put(None)


def test_tls_keeps_out_strangers_and_impostors(guarded, files, tmp_path):
    other = issue(tmp_path)
    for tls in (
        None,
        Tls(ca_file=files.ca),
        mutual(other, ca_file=files.ca),
        mutual(files, ca_file=other.ca),
        mutual(files, server_name="elsewhere.test"),
    ):
        client = Client(guarded.address, token=TOKEN, tls=tls, retries=0)
        with client, pytest.raises(Unavailable):
            client.info()


def lane_offer(channel):
    metadata = [("authorization", f"Bearer {TOKEN}")]
    return MqaServiceStub(channel).OpenLane(TcpLanes.request, metadata=metadata, timeout=20)


def test_a_ticket_is_no_way_around_tls(guarded, files, channel, tmp_path):
    def lanes(tls):
        return TcpLanes(guarded.address, Access(None, None, tls))

    other, offer = issue(tmp_path), lane_offer(channel)
    for tls in (
        None,
        Tls(ca_file=files.ca),
        mutual(other, ca_file=files.ca),
        mutual(files, ca_file=other.ca),
        mutual(files, ca_file=None),
        mutual(files, server_name="elsewhere.test"),
    ):
        with pytest.raises(Unavailable, match="the lane's port"):
            lanes(tls).enter(offer)
        with pytest.raises(Unavailable, match="the lane's port"):
            asyncio.run(lanes(tls).enter_async(offer))
    lanes(mutual(files)).enter(offer)[1].close()  # So the ticket was good.
    with pytest.raises(Unavailable, match="did not take the ticket"):
        lanes(mutual(files)).enter(offer)


def test_a_lane_with_tls_stays_open_from_call_to_call(guarded, files):
    """What TLS sends of its own accord must not pass for a reply, or for the lane's end."""
    with Client(guarded.address, lane="tcp", token=TOKEN, tls=mutual(files), retries=0) as client:
        cache, before = client.index_cache("index"), metric(guarded, REQUESTS, operation="OpenLane")
        with cache.step(**BATCH) as step:
            for width in [3, 3, 3, 50_000, 50_000, 50_000]:  # A wide reply takes many records.
                logits = step.logits(**LAYER, width=width).logits
                assert (logits.shape, logits[0, :3].tolist()) == ((1, width), [1, 2, 4])
        assert metric(guarded, REQUESTS, operation="OpenLane") == before + 1


def test_frames_that_share_a_tls_record_are_all_answered(guarded, files, channel):
    lanes = TcpLanes(guarded.address, Access(None, None, mutual(files)))
    with lanes.enter(lane_offer(channel))[1] as peer:
        peer.sendall(frame(b"\xff") * 3)
        for _ in range(3):
            assert pb.RunStepsResponse.FromString(receive(peer, frame_size(peer))).failure.message


def test_no_secret_reaches_the_log_or_the_metrics(guarded, files):
    client = Client(guarded.address, token=WRONG, tls=mutual(files))
    with client, pytest.raises(Unauthenticated, match="not accepted") as refusal:
        client.list_caches()
    (line,) = [x for x in guarded.events("call") if x["request_id"] == refusal.value.request_id]
    assert (line["operation"], line["status"]) == ("ListCaches", "UNAUTHENTICATED")
    told = guarded.log_file.read_text() + page(guarded.metrics_url)[1] + str(refusal.value)
    for secret in (TOKEN[:-1], SECOND, WRONG, files.key.read_text().splitlines()[1]):
        assert secret not in told


@pytest.mark.parametrize("metadata", [None, [("authorization", f"Bearer {TOKEN}")]])
def test_made_up_methods_add_no_labels(guarded, channel, metadata):
    for number in range(20):
        with pytest.raises(grpc.RpcError):
            channel.unary_unary(f"/{SERVICE}/MadeUp{number}")(b"", metadata=metadata, timeout=20)
    assert "MadeUp" not in page(guarded.metrics_url)[1]
    assert metadata or metric(guarded, "mqa_requests_total", operation="other") >= 20


def test_commands_take_credentials(guarded, files):
    flags = [f"--address={guarded.address}", f"--ca-file={files.ca}"]
    flags += [f"--cert-file={files.client_cert}", f"--key-file={files.client_key}"]
    refused = CliRunner().invoke(app, ["info", *flags])
    assert (refused.exit_code, refused.output) == (
        1,
        "mqa-server: the server needs a bearer token\n",
    )

    flags.append(f"--token-file={files.tokens}")
    assert json.loads(CliRunner().invoke(app, ["info", *flags]).output)["device"] == "cpu"
    flags += ["--batch=1", "--context=64", "--heads=8", "--k=4", "--warmup=1"]
    table = files.ca.with_name("table.json")
    for command in (["bench", "--calls=2", "--path=lane"], ["tune", f"--output={table}"]):
        result = CliRunner().invoke(app, [*command, *flags])
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize("lane", [False, True, "tcp"])
def test_a_token_is_replaced_without_a_restart(serve, tmp_path, fresh_reads, caplog, lane):
    theirs, ours = tmp_path / "server", tmp_path / "client"
    theirs.write_text(TOKEN), ours.write_text(TOKEN)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(token_file=theirs, lane_dir=Path(folder), lane_port=0) as server,
        Client(server.address, token_file=ours, lane=lane) as client,
    ):
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        theirs.write_text(SECOND)
        with cache.step(**BATCH) as step:
            with pytest.raises(Unauthenticated):
                step.logits(**LAYER)
            ours.write_text(SECOND)
            assert step.logits(**LAYER).logits.shape == (1, 3)

        theirs.write_text("")
        assert len(client.list_caches()) == 1
        assert "keeping the last good credentials: token_file holds no token" in caplog.text
        with Client(server.address) as stranger, pytest.raises(Unauthenticated):
            stranger.info()


def test_an_asyncio_stream_says_why_it_was_refused(serve, tmp_path, fresh_reads):
    async def refused(server):
        async with AsyncClient(server.address, token=TOKEN) as client:
            cache = await client.create_index_cache("index", layers=1, num_blocks=2)
            tokens.write_text(SECOND)
            for _ in range(20):  # The refusal races with the first message.
                with cache.step(**BATCH) as step, pytest.raises(Unauthenticated):
                    await step.logits(**LAYER)

    (tokens := tmp_path / "tokens").write_text(TOKEN)
    with serve(token_file=tokens) as server:
        asyncio.run(refused(server))


def test_a_certificate_is_replaced_without_a_restart(serve, tmp_path, fresh_reads):
    files = issue(tmp_path)
    tls = {"tls_cert_file": files.cert, "tls_key_file": files.key, "tls_client_ca_file": files.ca}
    with serve(lane_port=0, **tls) as server:
        for change in (lambda: None, lambda: issue(tmp_path), lambda: files.key.write_text("?")):
            change()
            with Client(server.address, tls=mutual(files), lane="tcp") as client:
                cache = client.create_index_cache("index", layers=1, num_blocks=2)
                assert cache.logits(**index_call()).logits.shape == (1, 3)
                cache.delete()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"token-file": "ca"}, "line 1 of token_file must be 16 to 4096"),
        ({"token-file": "missing"}, "token_file cannot be read"),
        ({"tls-cert-file": "cert"}, "must be given together"),
        ({"tls-client-ca-file": "ca"}, "must be given together"),
        ({"tls-cert-file": "cert", "tls-key-file": "client_key"}, "its unencrypted key"),
        ({"tls-cert-file": "key", "tls-key-file": "cert"}, "its unencrypted key"),
        (
            {"tls-cert-file": "cert", "tls-key-file": "key", "tls-client-ca-file": "tokens"},
            "tls_client_ca_file holds no PEM certificate",
        ),
    ],
)
def test_serve_does_not_start_with_bad_secrets(files, flags, message):
    given = [f"--{flag}={files.ca.with_name(name)}" for flag, name in flags.items()]
    result = CliRunner().invoke(app, ["serve", "--port=0", "--metrics-port=0", *given])
    assert result.exit_code == 1
    assert message in result.output
    assert "BEGIN" not in result.output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"token": ""}, "token must be 16 to 4096"),
        ({"token": f"{TOKEN}\nx-other: 1"}, "token must be 16 to 4096"),
        ({"token": TOKEN, "token_file": "tokens"}, "give one"),
        ({"token_file": TOKEN}, "token_file cannot be read"),
        ({"tls": True}, "it must be a Tls"),
        ({"tls": Tls(ca_file="missing")}, "ca_file cannot be read"),
        ({"tls": Tls(key_file="key")}, "cert_file and key_file must be given together"),
    ],
)
def test_a_client_refuses_bad_secrets_without_quoting_them(settings, message):
    with pytest.raises(InvalidArgument, match=message) as refusal:
        Client(**settings)
    assert TOKEN not in str(refusal.value)
