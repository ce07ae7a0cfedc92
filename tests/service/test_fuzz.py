"""No request crashes the server, gets INTERNAL or, if it is refused, changes a cache.

`Victim` asserts that of every call. FUZZ_SCALE=100 runs a hundred times as many examples.
"""

import os
import tempfile
from copy import deepcopy

import grpc
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import AttachmentCodec
from mqa_client.wire.steps import layer_tensor, layer_tensor_owners
from mqa_kernels import Device
from mqa_server.caches.registry import Registry
from tests.service.fuzzing.mutations import damaged, mutated, well_formed
from tests.service.fuzzing.victim import Victim

KERNELS = ["Logits", "Select", "Attend"]
TRANSFERS = ["Write", "ImportBlocks", "ExportBlocks", "CopyBlocks"]
METHODS = pb.DESCRIPTOR.services_by_name["MqaService"].methods
UNARY = [method.name for method in METHODS if not method.client_streaming]
MIB = 1 << 20


def fuzz(examples):
    budget = settings(max_examples=examples * int(os.environ.get("FUZZ_SCALE", "1")))
    # Hypothesis's own choices lean to the first of a list, and so to a message's first fields.
    return lambda test: budget(given(random=st.randoms(use_true_random=True))(test))


@pytest.fixture(scope="module")
def victim(serve):
    registries, create = set(), Registry.create
    limits = {"max_cache_bytes": 4 * MIB, "max_reply_bytes": MIB, "max_scratch_bytes": MIB}
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        # Triton's interpreter would take seconds to check each new variant.
        patch.setattr(Device, "backends", ("torch",))
        patch.setattr(Registry, "create", lambda *a: (registries.add(a[0]), create(*a))[1])
        with (
            serve(lane_dir=folder, lane_bytes=1 << 16, max_streams=4096, **limits) as server,
            grpc.insecure_channel(server.address) as channel,
        ):
            yield Victim(channel, registries)


def mutant(random, victim, name, changes=None):
    donors = victim.seeds[random.choice([name, *KERNELS, *TRANSFERS])]
    request = mutated(random, random.choice(victim.seeds[name]), donors, changes)
    note(f"{name}: {request}")
    return request


def on_stream(name, request, **fields):
    return pb.RunStepsRequest(**{name.lower(): request}, **fields)


def in_step(name, request, place=0):
    """The same call, with its batch and slots in a step that it opens."""
    message = on_stream(name, request, step=place, open={"batch": request.batch})
    call = getattr(message, name.lower())
    call.ClearField("batch")
    if call.append.HasField("slots"):
        message.open.slots.CopyFrom(call.append.slots)
        call.append.ClearField("slots")
    return message


def layer_tensors(request):
    """Those that are set."""
    return {
        name: layer_tensor(request, name)
        for name, owner in layer_tensor_owners(request.DESCRIPTOR).items()
        if (getattr(request, owner) if owner else request).HasField(name)
    }


def move_tensors(message, codec):
    """Takes a stream message's layer tensors out of it, and leaves regions in their place."""
    tensors = layer_tensors(getattr(message, message.WhichOneof("call"))).values()
    placements = [pair for tensor in tensors for pair in well_formed(tensor)]
    for tensor, _ in placements:
        tensor.ClearField("data")
    codec.place(placements)
    return message


def test_every_rpc_has_seeds_and_they_are_valid(victim):
    for name in UNARY:
        for seed in victim.seeds[name]:
            outcome = victim.call(name, seed.SerializeToString())
            assert outcome.status == "OK", (name, outcome)
            appends = name in KERNELS and seed.HasField("append")
            writes = name.startswith(("Create", "Delete", "Write", "Import", "Copy"))
            assert bool(outcome.changed) == (appends or writes)


@settings(max_examples=100)
@given(name=st.sampled_from(UNARY), data=st.binary())
def test_any_bytes(victim, name, data):
    victim.call(name, data)
    with victim.stream() as send:
        send(data)


@fuzz(300)
def test_requests_with_damaged_bytes(victim, random):
    name = random.choice([*UNARY, *KERNELS, *TRANSFERS])
    victim.call(name, damaged(random, random.choice(victim.seeds[name]).SerializeToString()))


@pytest.mark.parametrize("name", [name for name in UNARY if name not in KERNELS])
@fuzz(60)
def test_mutated_requests(victim, name, random):
    victim.call(name, mutant(random, victim, name).SerializeToString())


@pytest.mark.parametrize("name", KERNELS)
@fuzz(200)
def test_mutated_kernel_calls(victim, name, random):
    victim.call(name, mutant(random, victim, name).SerializeToString())


@fuzz(100)
def test_a_call_has_one_outcome_on_every_path(victim, random):
    name = random.choice(KERNELS)
    request = mutant(random, victim, name, changes=1)
    request.ClearField("attachment")
    alone = victim.call(name, request.SerializeToString())
    if any(tensor.HasField("region") for tensor in layer_tensors(request).values()):
        assert alone.status == "INVALID_ARGUMENT"
        return
    with victim.stream() as send:
        attachment = AttachmentCodec()
        assert send(attachment.encode(move_tensors(on_stream(name, request), attachment))) == alone
        assert send(in_step(name, request).SerializeToString()) == alone
    with victim.lane() as (send, lane):
        assert send(lane.encode(move_tensors(in_step(name, request), lane))) == alone


@pytest.mark.parametrize("path", ["stream", "lane"])
@fuzz(40)
def test_mutated_steps_leave_the_link_usable(victim, path, random):
    name = random.choice(KERNELS)
    seed = random.choice(victim.seeds[name])
    expected = victim.call(name, seed.SerializeToString())
    with getattr(victim, path)() as link:
        send, lane = link if path == "lane" else (link, None)
        for _ in range(6):
            # Calls of any kind meet the steps that earlier ones have opened and planned.
            kind, codec = random.choice([name, *KERNELS]), lane or AttachmentCodec()
            message = in_step(kind, random.choice(victim.seeds[kind]), random.randrange(2))
            if random.random() < 0.5:
                message.ClearField("open")
            message = mutated(random, move_tensors(message, codec), changes=random.randrange(3))
            note(message)
            data = codec.encode(message)
            send(damaged(random, data) if random.random() < 0.15 else data)
        assert send(in_step(name, seed).SerializeToString()) == expected


def test_a_call_cannot_abandon_itself(victim):
    request = deepcopy(victim.seeds["CopyBlocks"][0])
    request.fence.CopyFrom(pb.Fence(id=2**40 + 7, abandoned=[2**40 + 7]))
    assert victim.call("CopyBlocks", request.SerializeToString()).status == "INVALID_ARGUMENT"
