"""The server as a client in another language meets it."""

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import AttachmentCodec, decode
from mqa_client.wire.service_pb2_grpc import MqaServiceStub
from mqa_client.wire.tensors import DTYPES, decode_tensor, encode_tensor
from tests.service.support import metric


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def request():
    spec = pb.CacheSpec(index=pb.IndexCacheSpec(head_dim=32))
    inline = pb.InlineCache(spec=spec, blocks=encode_tensor("", np.zeros((1, 64 * 36), np.uint8)))
    return pb.LogitsRequest(
        cache=pb.CacheSource(inline=inline),
        queries=pb.IndexQueries(
            q=encode_tensor("", np.ones((1, 8, 32))), weights=encode_tensor("", np.ones((1, 8)))
        ),
        batch=pb.Batch(block_tables=encode_tensor("", [[0]]), context_lens=encode_tensor("", [2])),
    )


def refusal(channel, message):
    with pytest.raises(grpc.RpcError) as caught:
        MqaServiceStub(channel).Logits(message)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


@pytest.mark.parametrize("service", ["", "mqa.v1.MqaService"])
def test_health(channel, service):
    reply = health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    assert reply.status == reply.SERVING


def test_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "mqa.v1.MqaService" in database.get_services()
    assert (
        "Select" in DescriptorPool(database).FindServiceByName("mqa.v1.MqaService").methods_by_name
    )


@pytest.mark.parametrize(
    ("q", "message"),
    [
        ({"shape": [-1, 128]}, "q.shape is [-1, 128]"),
        ({"shape": [2**32, 2**32]}, "q.shape is [4294967296, 4294967296]"),
        ({"shape": [2**62, 0, 4], "data": b""}, "q.shape is [4611686018427387904, 0, 4]"),
        ({"shape": [1] * 9}, "q.shape has 9 sizes"),
        ({"data": bytes(1023)}, "q.data has 1023 bytes; float32 [1, 8, 32] needs 1024"),
        ({"dtype": 0}, "q.dtype is 0"),
        ({"dtype": 99}, "q.dtype is 99"),
    ],
)
def test_malformed_tensors_are_refused_by_field(channel, q, message):
    bad = request()
    bad.queries.q.CopyFrom(
        pb.Tensor(**{"dtype": pb.DTYPE_FLOAT32, "shape": [1, 8, 32], "data": bytes(1024)} | q)
    )
    assert message in refusal(channel, bad)


def test_the_split_is_refused_before_anything_else(channel):
    conflict = pb.Execution(split_kv=2, schedule=pb.SCHEDULE_BALANCED)
    assert "balanced" in refusal(channel, pb.LogitsRequest(execution=conflict))
    assert "split_kv is 0" in refusal(channel, pb.LogitsRequest(execution=pb.Execution(split_kv=0)))
    assert "cache is missing" in refusal(channel, pb.LogitsRequest())


def test_bytes_that_are_no_message_are_refused(channel):
    call = channel.unary_unary("/mqa.v1.MqaService/Logits").future(b"\xff\xff\xff")
    assert call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_an_unknown_back_end_is_refused(channel):
    bad = request()
    bad.execution.backend = 99
    assert "backend is 99" in refusal(channel, bad)


@settings(max_examples=150)
@given(
    field=st.sampled_from(
        ["q", "weights", "q_scales", "block_tables", "context_lens", "cu_seqlens_q", "blocks"]
    ),
    dtype=st.sampled_from(list(DTYPES)),
    shape=st.lists(st.sampled_from([0, 1, 1, 2, 8, 32]), max_size=4),
    byte=st.sampled_from([0, 1, 0x80, 0xFF]),
)
def test_any_tensor_in_any_field_is_served_or_refused(channel, field, dtype, shape, byte):
    message = request()
    owner = next(
        m for m in (message.queries, message.batch, message.cache.inline) if hasattr(m, field)
    )
    data = bytes([byte]) * (int(np.prod(shape)) * DTYPES[dtype].itemsize)
    getattr(owner, field).CopyFrom(pb.Tensor(dtype=dtype, shape=shape, data=data))
    code = MqaServiceStub(channel).Logits.future(message).code()
    assert code.name in ("OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")


def test_metrics_count_calls_by_status_and_time_them_by_stage(server, channel):
    def counts():
        stages = ("validate", "queue", "copy_in", "kernel", "copy_out")
        return np.array(
            [
                metric(server, "mqa_requests_total", operation="Logits", status=s)
                for s in ("OK", "INVALID_ARGUMENT")
            ]
            + [
                metric(server, "mqa_stage_duration_seconds_count", operation="Logits", stage=s)
                for s in stages
            ]
        )

    before = counts()
    assert decode_tensor("logits", MqaServiceStub(channel).Logits(request()).logits).tolist() == [
        [0, 0]
    ]
    refusal(channel, pb.LogitsRequest())
    assert (counts() - before).tolist() == [1] * 7


def test_a_generated_stub_can_use_an_attachment(channel):
    message, stub = request(), MqaServiceStub(channel)
    plain, q = stub.Logits(message), message.queries.q
    message.attachment = b"..." + q.data
    q.region.offset, q.region.size = 3, len(q.data)
    q.ClearField("data")
    reply = stub.Logits(message)
    assert not plain.HasField("attachment")
    assert (reply.attachment, reply.logits.region.size) == (plain.logits.data, 8)
    q.region.offset = 4
    assert "q.region is 1024 bytes at 4" in refusal(channel, message)


@given(st.lists(st.sampled_from([0, 1, 127, 128, 16383, 16384]), max_size=3))
def test_an_attachment_written_by_hand_is_protobuf(sizes):
    arrays = [np.random.default_rng(0).integers(256, size=n, dtype=np.uint8) for n in sizes]
    reply, codec = pb.SelectResponse(nan_count=7), AttachmentCodec()
    names = ("indices", "scores", "slots")[: len(arrays)]
    codec.place((getattr(reply, name), array) for name, array in zip(names, arrays, strict=True))
    data = codec.encode(reply)
    assert pb.SelectResponse.FromString(data).attachment == b"".join(arrays)
    parsed, codec = decode(pb.SelectResponse, data)
    assert parsed == reply
    for name, array in zip(names, arrays, strict=True):
        assert np.array_equal(codec.take(getattr(parsed, name)), array)


@pytest.mark.parametrize("length", [b"", b"\x80", b"\x05abc", b"\xff" * 12])
def test_an_attachment_that_is_cut_short_is_refused(channel, length):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/mqa.v1.MqaService/Logits")(b"\xa2\x01" + length)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
