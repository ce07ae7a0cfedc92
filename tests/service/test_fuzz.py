"""No request crashes the server, gets INTERNAL or, if it is refused, changes a cache.

`Victim` asserts that of every call. FUZZ_SCALE=100 runs a hundred times as many examples.
"""

import math
import os
import socket
import struct
import tempfile
from copy import deepcopy
from functools import partial

import grpc
import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from mqa_client.wire import bound as wire
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.codecs import AttachmentCodec
from mqa_client.wire.steps import FRAME_HEADER, frame, layer_tensor, layer_tensor_owners
from mqa_client.wire.tensors import fill_tensor
from mqa_kernels import Device
from mqa_server.caches.registry import Registry
from mqa_server.operations import families
from tests.service.fuzzing.links import PATHS
from tests.service.fuzzing.mutations import damaged, mutated, well_formed
from tests.service.fuzzing.victim import Victim

FIELDS = {operation.__name__: field for field, (_, operation) in families.KERNELS.items()}
KERNELS = [*FIELDS]
TRANSFERS = ["Write", "ImportBlocks", "ExportBlocks", "CopyBlocks"]
METHODS = pb.DESCRIPTOR.services_by_name["MqaService"].methods
UNARY = [method.name for method in METHODS if not method.client_streaming]
MIB = 1 << 20
ODD_INTEGERS = [-1, 0, 1, 2, 15, 16, 2**31 - 1, -(2**31)]
ODD_FLOATS = [0.0, -0.0, -1.0, 0.5, 2.0, 1e-320, 1e-9, 1e39, 1e308, math.inf, -math.inf, math.nan]

# An error that ends a lane's thread would otherwise be only a warning.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def fuzz(examples):
    budget = settings(max_examples=examples * int(os.environ.get("FUZZ_SCALE", "1")))
    # Hypothesis's own choices lean to the first of a list, and so to a message's first fields.
    return lambda test: budget(given(random=st.randoms(use_true_random=True))(test))


@pytest.fixture(scope="module")
def victim(serve):
    registries, create = set(), Registry.create
    limits = {"max_cache_bytes": 4 * MIB, "max_reply_bytes": MIB, "max_scratch_bytes": MIB}
    limits |= {"max_streams": 4096, "max_request_bytes": MIB}
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        # Triton's interpreter would take seconds to check each new variant.
        patch.setattr(Device, "backends", ("torch",))
        patch.setattr(Registry, "create", lambda *a: (registries.add(a[0]), create(*a))[1])
        with (
            serve(lane_dir=folder, lane_port=0, lane_bytes=1 << 17, **limits) as server,
            grpc.insecure_channel(server.address) as channel,
        ):
            yield Victim(channel, registries)


def mutant(random, victim, name, changes=None):
    donors = victim.seeds[random.choice([name, *KERNELS, *TRANSFERS])]
    request = mutated(random, random.choice(victim.seeds[name]), donors, changes)
    note((name, request))
    return request


def on_stream(name, request, **fields):
    return pb.RunStepsRequest(**{FIELDS[name]: request}, **fields)


def in_step(name, request, place=0):
    """The same call, with its batch and slots in a step that it opens."""
    message = on_stream(name, request, step=place, open={"batch": request.batch})
    call = getattr(message, FIELDS[name])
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
            appends = hasattr(seed, "append") and seed.HasField("append")
            writes = name.startswith(("Create", "Delete", "Write", "Import", "Copy"))
            assert bool(outcome.changed) == (appends or writes)


@settings(max_examples=100)
@given(name=st.sampled_from(UNARY), data=st.binary())
def test_any_bytes(victim, name, data):
    victim.call(name, data)
    with victim.link("stream") as link:
        victim.send(link, data)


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
    with victim.link("stream") as link:
        send, attachment = partial(victim.send, link), AttachmentCodec()
        assert send(attachment.encode(move_tensors(on_stream(name, request), attachment))) == alone
        assert send(in_step(name, request).SerializeToString()) == alone
    for path in ("lane", "tcp"):
        with victim.link(path) as link:
            codec = link.codec or AttachmentCodec()
            data = codec.encode(move_tensors(in_step(name, request), codec))
            assert victim.send(link, data) == alone


@fuzz(60)
def test_a_transfer_has_one_outcome_alone_and_on_a_lane(victim, random):
    name, field = random.choice(
        [("Write", "write"), ("ImportBlocks", "import_blocks"), ("ExportBlocks", "export_blocks")]
    )
    request = mutant(random, victim, name, changes=1)
    alone = victim.call(name, request.SerializeToString())
    if not any(tensor.HasField("region") for tensor in layer_tensors(request).values()):
        with victim.link("lane") as link:
            message = move_tensors(pb.RunStepsRequest(**{field: request}), link.codec)
            assert victim.send(link, link.codec.encode(message)) == alone


@pytest.mark.parametrize("path", ["stream", "lane"])
@fuzz(40)
def test_mutated_steps_leave_the_link_usable(victim, path, random):
    name = random.choice(KERNELS)
    seed = random.choice(victim.seeds[name])
    expected = victim.call(name, seed.SerializeToString())
    with victim.link(path) as link:
        send, lane = partial(victim.send, link), link.codec
        for _ in range(6):
            # Calls of any kind meet the steps that earlier ones have opened and planned.
            kind, codec = random.choice([name, *KERNELS]), lane or AttachmentCodec()
            message = in_step(kind, random.choice(victim.seeds[kind]), random.randrange(2))
            if random.random() < 0.5:
                message.ClearField("open")
            message = mutated(random, move_tensors(message, codec), changes=random.randrange(3))
            note(message)
            data = codec.encode(message)
            send((damaged(random, data) if random.random() < 0.15 else data) or b"?")
        assert send(in_step(name, seed).SerializeToString()) == expected


@pytest.mark.parametrize("path", ["stream", "lane"])
@fuzz(10)
def test_only_a_selection_that_succeeds_replaces_the_steps_last(victim, path, random):
    seed = random.choice(victim.seeds["SelectAttend"])
    selecting = in_step("SelectAttend", seed)
    selecting.open.id, selecting.select_attend.return_indices = random.getrandbits(63) + 1, True
    listing = pb.LatentAttendRequest(cache=seed.cache, q=seed.q, softmax_scale=0.1)
    reusing = on_stream("LatentAttend", listing, step=0)
    reusing.latent_attend.reuse_top_k = seed.k
    with victim.link(path) as link:

        def send(message):
            return victim.send(link, message.SerializeToString())

        shape, indices = send(selecting).results["indices"]
        fill_tensor(listing.indices, np.frombuffer(indices, np.int32).reshape(shape))
        expected = send(on_stream("LatentAttend", listing, step=0))
        assert expected.status == "OK"
        again = on_stream("SelectAttend", selecting.select_attend, step=0)
        for _ in range(6):
            message = deepcopy(random.choice([again, reusing]))
            call = getattr(message, message.WhichOneof("call"))
            call.CopyFrom(mutated(random, call))
            note(message)
            if send(message).status == "OK" and message.HasField("select_attend"):
                send(again)
            assert send(reusing) == expected


def bind(random, victim, link, appends=(False, True)):
    """Binds a seed. Returns a function that writes it as a bound call, and the binding message."""

    def suits(seed):
        return seed.cache.HasField("resident") and seed.HasField("append") in appends

    name = random.choice([name for name in KERNELS if any(map(suits, victim.seeds[name]))])
    seed, number = random.choice([*filter(suits, victim.seeds[name])]), random.randrange(2)
    message = in_step(name, seed)
    message.bind = number
    reply = link.exchange(message.SerializeToString())
    assert victim.outcome_of(reply, link).status == "OK"
    binding = pb.RunStepsResponse.FromString(reply).binding
    return partial(link.write_bound, binding, number, seed.cache.resident.layer, seed), message


def spoil(random, link):
    """One field of the bound call's header, a scalar, or some bytes of its tensors."""
    header, kind = wire.REQUEST_HEADER_AT, random.randrange(6)
    if kind == 0:
        at = header + random.choice([0, 4, 8, 12])
        struct.pack_into("<i", link.memory, at, random.choice(ODD_INTEGERS))
    elif kind < 3:
        at = random.choice([header + 16, *range(wire.SCALARS_AT, wire.SCALARS_AT + 40, 8)])
        struct.pack_into("<d", link.memory, at, random.choice(ODD_FLOATS))
    elif kind == 3:  # Sinks and slopes come first.
        at = wire.TENSORS_AT + 4 * random.randrange(32)
        struct.pack_into("<f", link.memory, at, random.choice([math.nan, math.inf, -3e38]))
    elif kind == 4:  # Indices are among the tensors.
        at = random.choice(link.places) + 4 * random.randrange(12)
        struct.pack_into("<i", link.memory, at, random.choice(ODD_INTEGERS))
    else:
        at = random.randrange(header, link.end)
        link.memory[at : at + 16] = random.randbytes(16)


@pytest.mark.parametrize("path", PATHS)
@fuzz(12)
def test_spoiled_bound_calls_leave_the_binding_usable(victim, path, random):
    with victim.link(path) as link:
        write, _ = bind(random, victim, link)
        write()
        expected = victim.call_bound(link)
        assert expected.status == "OK"
        for _ in range(8):
            write()
            for _ in range(random.randint(1, 2)):
                spoil(random, link)
            if random.random() < 0.2:
                victim.send(link, damaged(random, link.bound_message()) or b"?")  # Not a bell.
            else:
                victim.call_bound(link)
        write()
        assert victim.call_bound(link) == expected


@fuzz(40)
def test_a_call_that_has_advanced_to_a_mutated_step_does_what_a_message_does(victim, random):
    with victim.link("tcp") as link:
        write, message = bind(random, victim, link)
        message.open.CopyFrom(mutated(random, message.open, changes=random.randrange(2)))
        note(message.open)
        advance = pb.RunStepsRequest(step=1, open=message.open, advance=message.bind)
        advanced = victim.send(link, advance.SerializeToString())
        write()
        bound = victim.call_bound(link)
        assert not advanced.changed
        if advanced.status != "OK":
            assert bound.status == advanced.status
            return
        # Only the call's indices can still be refused: the new step's rows may be shorter.
        assert bound.status == "OK" or bound.message.startswith("indices[")
        general = victim.send(link, message.SerializeToString())
        assert (general.status, general.changed) == (bound.status, bound.changed)


def whole_frames(data):
    """The sizes of the frames that the bytes hold in full."""
    while len(data) >= FRAME_HEADER.size:
        (size,), data = FRAME_HEADER.unpack_from(data), data[FRAME_HEADER.size :]
        if size <= len(data):
            yield size
        data = data[size:]


@pytest.mark.parametrize("path", ["lane", "tcp"])
@fuzz(25)
def test_each_whole_frame_of_damaged_bytes_gets_one_answer(victim, path, random):
    with victim.link(path) as link:
        write, message = bind(random, victim, link, appends=[False])
        write()
        frames = [message.SerializeToString(), link.bound_message(), b"", random.randbytes(9)]
        frames = [frame(random.choice(frames)) for _ in range(3)]
        data = b"".join(damaged(random, x) if random.random() < 0.5 else x for x in frames)
        data = data[: 1 << 16]  # The socket holds this much while the replies wait.
        cut = random.randint(0, len(data))
        link.peer.sendall(data[:cut]), link.peer.sendall(data[cut:])
        for size in whole_frames(data):
            if size or path == "tcp":
                victim.outcome_of(link.receive(), link)
        link.peer.shutdown(socket.SHUT_WR)
        assert not link.peer.recv(1)


@pytest.mark.parametrize("path", ["lane", "tcp"])
def test_a_frame_over_the_limit_is_refused_and_the_lane_goes_on(victim, path):
    seed = on_stream("Logits", victim.seeds["Logits"][0]).SerializeToString()
    with victim.link(path) as link:
        refusal = victim.send(link, bytes([wire.TAG]) * 3 * MIB)
        assert refusal.message.endswith(f"max_request_bytes, is {MIB}")
        assert victim.send(link, seed).status == "OK"


def test_a_call_cannot_abandon_itself(victim):
    request = deepcopy(victim.seeds["CopyBlocks"][0])
    request.fence.CopyFrom(pb.Fence(id=2**40 + 7, abandoned=[2**40 + 7]))
    assert victim.call("CopyBlocks", request.SerializeToString()).status == "INVALID_ARGUMENT"
