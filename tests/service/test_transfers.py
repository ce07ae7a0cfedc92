"""Blocks, writes and other large calls, on every path."""

import asyncio
import queue
import tempfile
import threading
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mqa_client import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    InvalidArgument,
    ResourceExhausted,
    Unavailable,
)
from mqa_client.wire import SERVICE, chunks
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.buffers import copy_bytes
from mqa_client.wire.codecs import AttachmentCodec, SharedMemoryCodec, decode
from mqa_client.wire.tensors import encode_tensor
from mqa_server.engine import staging
from mqa_server.operations import transfers
from mqa_server.transport import lanes, service, streams
from tests.service.support import busy_device, index_call, keys_with_logits, metric, wait_until
from tests.service.test_lanes import exchange, lane_to

MIB = 1 << 20
BLOCK_BYTES = 8448
LANES = {"gRPC": False, "shared": True, "tcp": "tcp"}
every_path = pytest.mark.parametrize("lane", LANES.values(), ids=LANES)
both_lanes = pytest.mark.parametrize("lane", [True, "tcp"], ids=["shared", "tcp"])


@pytest.fixture(scope="module")
def with_lanes(serve):
    @contextmanager
    def start(device="cpu", **settings):
        with (
            tempfile.TemporaryDirectory() as folder,
            serve(device, lane_dir=folder, lane_port=0, **settings) as server,
        ):
            yield server

    return start


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def server(request, with_lanes):
    with with_lanes(request.param) as server:
        yield server


@pytest.fixture
def requests(monkeypatch):
    """The operation of each request that came on a stream or a lane, and its size unattached."""
    seen = []

    def spy(kind, data):
        request, codec = decode(kind, data)
        seen.append((request.WhichOneof("call"), request.ByteSize()))
        return request, codec

    monkeypatch.setattr(streams, "decode", spy)
    return seen


def random_blocks(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, BLOCK_BYTES), dtype=np.uint8)


def plain_export(server, cache, ids):
    """By one unary call, as a client in another language would."""
    request = pb.ExportBlocksRequest(cache=cache._layer(0), block_ids=encode_tensor("ids", ids))
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as link:
        reply = link.unary_unary(f"/{SERVICE}/ExportBlocks")(request.SerializeToString())
    data = pb.ExportBlocksResponse.FromString(reply).blocks.data
    return np.frombuffer(data, np.uint8).reshape(-1, BLOCK_BYTES)


@every_path
@pytest.mark.parametrize("count", [0, 1, 100, 2300])
def test_blocks_arrive_whole_and_outside_protobuf(server, client, requests, lane, count):
    client.create_index_cache("index", layers=1, num_blocks=2400)
    ids, blocks = np.random.default_rng(0).permutation(2400)[:count], random_blocks(count)
    with Client(server.address, lane=lane) as own:
        cache = own.index_cache("index")
        cache.import_blocks(layer=0, block_ids=ids, blocks=blocks)
        exported = cache.export_blocks(layer=0, block_ids=ids[::-1])
        calls = [name for name, _ in requests]
        cache.export_blocks(layer=0, block_ids=ids)  # This must not change the earlier result.
    np.testing.assert_array_equal(exported, blocks[::-1], strict=True)
    np.testing.assert_array_equal(plain_export(server, cache, ids), blocks)
    assert exported.spec == cache.info.spec
    each = 2 if count == 2300 else int(bool(lane))
    assert calls == ["import_blocks"] * each + ["export_blocks"] * each
    assert all(size < 8 * count + 256 for _, size in requests)


@every_path
def test_the_asyncio_client_moves_blocks_too(server, client, requests, lane):
    owner = client.create_index_cache("index", layers=1, num_blocks=600)
    blocks = random_blocks(600)

    async def move():
        async with AsyncClient(server.address, lane=lane) as own:
            cache = await own.index_cache("index")
            await cache.import_blocks(layer=0, block_ids=range(600), blocks=blocks)
            return await cache.export_blocks(layer=0, block_ids=range(600))

    np.testing.assert_array_equal(asyncio.run(move()), blocks)
    np.testing.assert_array_equal(plain_export(server, owner, range(600)), blocks)
    assert len(requests) == 2


@both_lanes
@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_transfer_takes_two_lanes_and_stops_at_an_error(with_lanes, monkeypatch, lane, kind):
    blocks, where = random_blocks(20), {"layer": 0, "block_ids": range(20)}
    prepare, together, seen = transfers.ImportBlocks.prepare, threading.Barrier(2), []

    def meeting(*arguments):
        seen.append(together.wait(20))
        return prepare(*arguments)

    async def done(result):
        return await result if kind is AsyncClient else result

    async def move(client):
        cache = await done(client.create_index_cache("index", layers=1, num_blocks=20))
        assert cache.info.blocks_per_transfer == 2
        await done(cache.import_blocks(**where, blocks=blocks))
        with pytest.raises(InvalidArgument, match="block_format_version is 2"):
            await done(cache.import_blocks(**where, blocks=~blocks, block_format_version=2))
        np.testing.assert_array_equal(await done(cache.export_blocks(**where)), blocks)
        assert metric(server, "mqa_streams") == 2
        await done(client.close())

    monkeypatch.setattr(transfers.ImportBlocks, "prepare", meeting)
    with with_lanes(max_reply_bytes=20_000) as server:
        asyncio.run(move(kind(server.address, lane=lane)))
    assert len(seen) == 10 + 2


@every_path
def test_large_writes_and_conversions_equal_small_unary_ones(server, client, lane):
    keys = np.random.default_rng(0).standard_normal((6400, 128), np.float32)
    small = client.create_index_cache("small", layers=1, num_blocks=100)
    for slots in np.arange(6400).reshape(4, -1):
        small.write(layer=0, keys=keys[slots], slots=slots)
    where = {"layer": 0, "block_ids": range(100)}
    with Client(server.address, lane=lane) as own:
        cache = own.create_index_cache("large", layers=1, num_blocks=100, layout="shuffled")
        assert cache.write(layer=0, keys=keys, slots=range(6400)).kernel > 0
        plain, shuffled = cache.export_blocks(**where, layout="plain"), cache.export_blocks(**where)
        np.testing.assert_array_equal(plain, small.export_blocks(**where))
        cache.import_blocks(**where, blocks=plain[::-1])
        np.testing.assert_array_equal(cache.export_blocks(**where), shuffled[::-1])


@both_lanes
def test_keys_and_values_are_written_from_one_lane(server, client, lane):
    tokens = np.random.default_rng(0).standard_normal((2, 4096, 2, 64), np.float32)
    spec = {"layers": 1, "num_blocks": 64, "kv_heads": 2, "head_dim": 64, "block_size": 64}
    with Client(server.address, lane=lane) as own:
        caches = [c.create_kv_cache(str(n), **spec) for n, c in enumerate((own, client))]
        caches[0].write(layer=0, keys=tokens[0], values=tokens[1], slots=range(4096))
        for slots in np.arange(4096).reshape(4, -1):
            caches[1].write(layer=0, keys=tokens[0, slots], values=tokens[1, slots], slots=slots)
        ours, theirs = (cache.export_blocks(layer=0, block_ids=range(64)) for cache in caches)
    assert theirs.any()
    np.testing.assert_array_equal(ours, theirs)


@every_path
def test_an_export_fills_out(server, client, lane):
    blocks, where = random_blocks(300), {"layer": 0, "block_ids": range(300)}
    with Client(server.address, lane=lane) as own:
        cache = own.create_index_cache("index", layers=1, num_blocks=300)
        cache.import_blocks(**where, blocks=blocks)
        result = cache.export_blocks(**where, out=(out := np.zeros_like(blocks)))
        np.testing.assert_array_equal(out, blocks)
        assert np.shares_memory(result, out)
        assert result.spec == cache.info.spec
        for wrong, message in [
            (out[1:], r"out is uint8 \[299, 8448\]; .* uint8 \[300, 8448\]"),
            (out.view(np.int8), "out is int8"),
            (out[::-1], "out is strided"),
            (np.broadcast_to(out, out.shape), "out is read-only"),
            (torch.from_numpy(out), "out is a Tensor"),
        ]:
            with pytest.raises(InvalidArgument, match=message):
                cache.export_blocks(**where, out=wrong)


@every_path
def test_a_refused_transfer_changes_nothing_and_the_next_works(server, client, lane):
    blocks, where = random_blocks(600), {"layer": 0, "block_ids": range(600)}
    with Client(server.address, lane=lane) as own:
        cache = own.create_index_cache("index", layers=1, num_blocks=600)
        cache.import_blocks(**where, blocks=blocks)
        with pytest.raises(InvalidArgument, match="block_format_version is 2"):
            cache.import_blocks(**where, blocks=~blocks, block_format_version=2)
        with pytest.raises(InvalidArgument, match="layer is 1"):
            cache.export_blocks(**where | {"layer": 1})
        np.testing.assert_array_equal(cache.export_blocks(**where), blocks)


@every_path
def test_a_call_that_is_larger_than_the_lane_is_attached(with_lanes, requests, lane):
    """Both its queries and its logits are."""
    call = index_call(1024, [3] * 1024, width=1024)
    with with_lanes(lane_bytes=MIB) as server, Client(server.address, lane=lane) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=600)
        cache.import_blocks(layer=0, block_ids=range(600), blocks=(blocks := random_blocks(600)))
        np.testing.assert_array_equal(cache.export_blocks(layer=0, block_ids=range(600)), blocks)
        cache.write(layer=0, keys=keys_with_logits(1, 2, 4), slots=range(3))
        batch = {name: call.pop(name) for name in ("block_tables", "context_lens")}
        with cache.step(**batch) as step:
            results = cache.logits(**call, **batch), step.logits(**call), step.logits(**call)
    for result in results:
        np.testing.assert_array_equal(result.logits, [[1, 2, 4, *[-np.inf] * 1021]] * 1024)
    assert [name for name, _ in requests].count("logits") == 3
    assert all(size < 64 << 10 for _, size in requests)


@both_lanes
def test_a_lanes_blocks_are_not_staged_and_pause_between_chunks(server, client, monkeypatch, lane):
    copy, pauses = staging._copy_in_chunks, []

    def spy(target, source, pause):
        assert (source if target.is_cuda else target).is_pinned() or not (
            target.is_cuda or source.is_cuda
        )
        pauses.append(0)
        copy(target, source, lambda: (pauses.append(pauses.pop() + 1), pause()))

    monkeypatch.setattr(staging, "_copy_in_chunks", spy)
    monkeypatch.setattr(staging, "DIRECT_BYTES", 4 << 20)
    with Client(server.address, lane=lane) as own:
        cache = own.create_index_cache("index", layers=1, num_blocks=1500)
        cache.import_blocks(layer=0, block_ids=range(1500), blocks=random_blocks(1500))
        cache.export_blocks(layer=0, block_ids=range(1500))
    assert pauses == [1500 * BLOCK_BYTES // staging.DIRECT_BYTES] * 2


@pytest.mark.gpu
@both_lanes
def test_a_lane_is_pinned_by_its_first_large_transfer_until_it_closes(
    with_lanes, monkeypatch, lane
):
    pinned, pin = [], staging.pin
    monkeypatch.setattr(staging, "pin", lambda memory: (pinned.append(memory), pin(memory)))
    with with_lanes("cuda") as server:
        with Client(server.address, lane=lane) as client:
            cache = client.create_index_cache("index", layers=1, num_blocks=600)
            cache.export_blocks(layer=0, block_ids=[0])
            assert not pinned
            cache.export_blocks(layer=0, block_ids=range(600))
            cache.import_blocks(layer=0, block_ids=range(600), blocks=random_blocks(600))
            assert [memory.is_pinned() for memory in pinned] == [True]
        wait_until(lambda: metric(server, "mqa_streams") == 0)
        assert not pinned[0].is_pinned()


def test_block_ids_in_shared_memory_cannot_change_once_checked(with_lanes, monkeypatch):
    with with_lanes() as server, Client(server.address) as client, lane_to(server) as lane:
        cache, (peer, memory) = client.create_index_cache("index", layers=1, num_blocks=2), lane
        request = pb.RunStepsRequest(import_blocks={"cache": cache._layer(0)})
        call, block = request.import_blocks, random_blocks(1)
        SharedMemoryCodec(memoryview(memory)).place(
            [(call.block_ids, np.ones(1, np.int64)), (call.blocks, block)]
        )
        monkeypatch.setattr(transfers, "check_unique", lambda *_: memory.write(b"\x7f" * 8))
        assert exchange(peer, request.SerializeToString()).HasField("import_blocks")
        assert memory[:8] == b"\x7f" * 8
        np.testing.assert_array_equal(cache.export_blocks(layer=0, block_ids=[1]), block)


@every_path
def test_an_import_that_expires_in_the_queue_never_lands(with_lanes, monkeypatch, lane):
    where, fences = {"layer": 0, "block_ids": range(300)}, []
    prepare = transfers.ImportBlocks.prepare
    monkeypatch.setattr(
        transfers.ImportBlocks, "prepare", lambda *a: (fences.append(a[1].fence), prepare(*a))[1]
    )
    with with_lanes() as server, Client(server.address, lane=lane) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=300)
        with busy_device(monkeypatch, cache), pytest.raises(DeadlineExceeded):
            cache.import_blocks(**where, blocks=random_blocks(300), timeout=1)
        wait_until(lambda: metric(server, "mqa_requests_total", operation="ImportBlocks") == 1)
        assert not cache.export_blocks(**where).any()
        cache.import_blocks(**where, blocks=random_blocks(300))
    assert fences[1].abandoned == (fences[0].id,)


@pytest.mark.parametrize("lane", [False, True], ids=["gRPC", "shared"])
def test_transfers_are_unary_with_a_server_that_does_not_offer_more(
    with_lanes, monkeypatch, requests, lane
):
    monkeypatch.setattr(service, "LARGE_MESSAGES", "x-other")
    monkeypatch.setattr(service.Service, "_open_lane", lambda self, r, _: self._lanes.offer(r))
    blocks, where = random_blocks(300), {"layer": 0, "block_ids": range(300)}
    with with_lanes() as server, Client(server.address, lane=lane) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=300)
        cache.import_blocks(**where, blocks=blocks)
        np.testing.assert_array_equal(cache.export_blocks(**where), blocks)
    assert not requests


@every_path
def test_a_transfer_needs_no_free_stream_and_keeps_none_for_grpc(with_lanes, requests, lane):
    blocks, where = random_blocks(300), {"layer": 0, "block_ids": range(300)}
    with with_lanes(max_streams=1) as server, Client(server.address, lane=lane) as client:
        cache = client.create_index_cache("index", layers=1, num_blocks=300)
        with lane_to(server):
            cache.import_blocks(**where, blocks=blocks)
        wait_until(lambda: metric(server, "mqa_streams") == 0)
        np.testing.assert_array_equal(cache.export_blocks(**where), blocks)
        wait_until(lambda: metric(server, "mqa_streams") == bool(lane))
    assert [name for name, _ in requests] == ["export_blocks"]


@both_lanes
def test_a_transfer_is_unary_if_the_last_lane_goes_to_another(with_lanes, monkeypatch, lane):
    """Two that ask together both get a ticket for it, as do the two lanes of one transfer."""
    issue = lanes.Lanes._issue

    def issue_and_lose_the_room(*arguments, **options):
        open_streams._limit = 1
        ticket = issue(*arguments, **options)
        open_streams._limit = 0
        return ticket

    async def write_async():
        async with AsyncClient(server.address, lane=lane) as own:
            cache = await own.index_cache("index")
            await cache.write(layer=0, keys=keys_with_logits(3), slots=[2])

    with with_lanes() as server, Client(server.address, lane=lane, retries=0) as own:
        open_streams = server._streams
        monkeypatch.setattr(lanes.Lanes, "_issue", issue_and_lose_the_room)
        cache = own.create_index_cache("index", layers=1, num_blocks=2)
        cache.write(layer=0, keys=keys_with_logits(1, 2), slots=[0, 1])
        asyncio.run(write_async())
        with pytest.raises(Unavailable, match="did not take the ticket"):
            cache.logits(**index_call())
        monkeypatch.undo()
        open_streams._limit = 1
        assert cache.logits(**index_call()).logits.tolist() == [[1, 2, 3]]


def test_a_transfer_works_where_the_lanes_folder_is_not_shared(serve, tmp_path):
    """As in release 0.1.0, whose transfers were all unary."""
    with serve(lane_dir=tmp_path) as server, Client(server.address, lane=True) as own:
        next(tmp_path.glob("*.sock")).unlink()
        cache = own.create_index_cache("index", layers=1, num_blocks=2)
        blocks = np.full((1, BLOCK_BYTES), 7, np.uint8)
        cache.import_blocks(layer=0, block_ids=[1], blocks=blocks)
        np.testing.assert_array_equal(cache.export_blocks(layer=0, block_ids=[1]), blocks)


@every_path
def test_a_large_request_is_refused_by_name(with_lanes, lane):
    with (
        with_lanes(max_request_bytes=3 * MIB, lane_bytes=MIB) as server,
        Client(server.address, lane=lane) as client,
    ):
        cache = client.create_index_cache("index", layers=1, num_blocks=2)
        with pytest.raises(ResourceExhausted, match="max_request_bytes, is 3145728"):
            cache.logits(**index_call(1024, [3] * 1024))


@given(st.lists(st.sampled_from([0, 1, MIB - 1, MIB, 2 * MIB + 1]), max_size=4))
def test_chunks_are_protobuf_and_make_the_message_again(sizes):
    parts = [b"\x08\x00", *(np.random.default_rng(size).bytes(size) for size in sizes)]
    whole, sent = b"".join(parts), list(chunks.messages(parts, may_chunk=True))
    assembler = chunks.Assembler()
    *missing, last = map(assembler.add, sent)
    assert missing == [None] * len(missing)
    assert bytes(last) == whole
    assert max(map(len, sent)) <= chunks.LARGE_BYTES
    if missing:
        parsed = [pb.RunStepsResponse.FromString(data) for data in sent]
        assert {message.chunk_of for message in parsed} == {len(whole)}
        assert b"".join(message.attachment for message in parsed) == whole


def test_bad_chunks_are_refused_and_the_stream_goes_on(server, client):
    cache = client.create_index_cache("index", layers=1, num_blocks=400)
    request = pb.RunStepsRequest(export_blocks={"cache": cache._layer(0)})
    request.export_blocks.block_ids.CopyFrom(encode_tensor("block_ids", range(400)))
    good = AttachmentCodec().encode(request)

    def chunk(total, data, **more):
        return pb.RunStepsRequest(chunk_of=total, attachment=data, **more).SerializeToString()

    with ExitStack() as stack:
        limits = [("grpc.max_receive_message_length", -1)]
        channel = stack.enter_context(grpc.insecure_channel(server.address, limits))
        stack.callback((sent := queue.SimpleQueue()).put, None)
        replies = channel.stream_stream(f"/{SERVICE}/RunSteps")(iter(sent.get, None), timeout=60)
        for messages, error in [
            ([chunk(2, b"abc")], "chunk_of is 2; the chunks have 3 bytes"),
            ([chunk(9, b"abc"), chunk(8, b"d")], "chunk_of is 8; in the chunks before, it was 9"),
            ([chunk(9, b"abc"), good], "chunk_of is missing; the last message still lacks 6"),
            ([chunk(9, b"")], "non-empty attachment"),
            ([chunk(9, b"abc", bind=1)], "the only other field"),
            ([chunk(9, b"abc")[:5]], "the only other field"),
            ([chunk(2**64 - 1, b"a"), chunk(1, b"a")], "chunk_of is 1"),
        ]:
            for message in [*messages, chunk(len(good), good[:7]), chunk(len(good), good[7:])]:
                sent.put(message)
            assert error in pb.RunStepsResponse.FromString(next(replies)).failure.message
            # Without large_messages, the response is one message.
            response = pb.RunStepsResponse.FromString(next(replies))
            assert len(response.attachment) == 400 * BLOCK_BYTES


@pytest.mark.parametrize("size", [0, 4 * MIB + 1, 9 * MIB + 3])
@pytest.mark.parametrize("shift", [0, 1, 10 * MIB])
def test_a_copy_on_several_threads_is_whole_even_if_it_overlaps(size, shift):
    memory = np.frombuffer(np.random.default_rng(0).bytes(20 * MIB), np.uint8).copy()
    expected = memory.copy()
    expected[shift : shift + size] = memory[:size]
    copy_bytes(memory[shift : shift + size], memory[:size])
    assert np.array_equal(memory, expected)
