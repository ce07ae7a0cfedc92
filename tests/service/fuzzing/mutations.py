"""Small changes to a message. They follow its descriptor, so a new field is fuzzed at once."""

import math

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from mqa_client.wire import WireError
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import DTYPES, decode_tensor, fill_tensor

SIZES = [0, 0, 1, 1, 2, 3, 4, 7, 16, 17, 32, 64, 65, 128, 129, 256]
EDGES = [2**power + step for power in (10, 12, 24, 31, 32, 63, 64) for step in (-1, 0, 1)]
INTEGERS = [*SIZES, -1, -1, -2, *EDGES, *(-edge for edge in EDGES[1::3])]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-45, 1e-29, 1e29, 3e38, math.inf, -math.inf, math.nan]
CACHES = ["fp8", "bf16", "window", "state"]
TEXTS = ["", *CACHES, "\0", "a\nb", "%s{}%ff", "é" * 128, "\U0010ffff" * 200, "x" * 9000]
INTEGER_TYPES = {
    FieldDescriptor.TYPE_INT32: np.int32,
    FieldDescriptor.TYPE_INT64: np.int64,
    FieldDescriptor.TYPE_UINT64: np.uint64,
    FieldDescriptor.TYPE_FIXED64: np.uint64,
}
MAX_ELEMENTS = 1 << 17


def mutated(random, message, donors=(), changes=None):
    """A copy with a few changes. `donors` are other messages, whose parts may be grafted on."""
    copy = type(message).FromString(message.SerializeToString())
    for _ in range(random.choice([1, 1, 1, 2, 2, 4]) if changes is None else changes):
        change = random.choices([_change_field, _change_tensor, _change_size, _graft], [4, 4, 2, 1])
        change[0](random, copy, donors)
    return copy


def damaged(random, data):
    """Bytes that were flipped, cut, dropped, repeated or added on the way."""
    at, noise = random.randint(0, len(data)), random.randbytes(random.randint(1, 6))
    # Most of a long message is tensors' contents, and its structure lies near the ends.
    at = random.choice([at, at % 64, max(0, len(data) - at % 256)])
    head, tail = data[:at], data[at:]
    flipped = bytes([byte ^ 1 << random.randrange(8) for byte in tail[:1]]) + tail[1:]
    return head + random.choice([flipped, flipped, b"", tail[len(noise) :], data, noise + tail])


def parts(message):
    """The message, and all that are set within it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from parts(part)


def _change_field(random, message, _):
    places = [
        (part, field)
        for part in parts(message)
        for field in part.DESCRIPTOR.fields
        if not isinstance(part, pb.Tensor)
    ]
    if places:
        _set(random, *random.choice(places))


def _set(random, owner, field):
    if random.random() < 0.15:
        owner.ClearField(field.name)
    elif field.is_repeated:
        values = getattr(owner, field.name)
        if field.message_type:
            _change_field(random, values.add(), ())
        else:
            values.append(_scalar(random, owner, field))
        values.extend([values[-1]] * random.choice([0, 0, 0, 16, 1024]))
    elif not field.message_type:
        setattr(owner, field.name, _scalar(random, owner, field))
    elif isinstance(part := getattr(owner, field.name), pb.Tensor):
        shape = random.choices(SIZES[:10], k=random.randint(0, 3))
        fill_tensor(part, np.ones(shape, random.choice([*DTYPES.values()])))
    else:
        part.SetInParent()
        _change_field(random, part, ())


def _scalar(random, owner, field):
    if field.enum_type:
        return random.choice([*field.enum_type.values_by_number, -1, 99])
    if field.type in INTEGER_TYPES:
        limits = np.iinfo(INTEGER_TYPES[field.type])
        # Faults hide where one field equals another, or misses it by one.
        near = [x for _, x in owner.ListFields() if type(x) is int]
        near = [x + step for x in near for step in (-1, 0, 0, 1)]
        number = random.choice(random.choice([SIZES, INTEGERS, near or SIZES]))
        return min(max(number, limits.min), limits.max)
    return random.choice(
        {
            FieldDescriptor.TYPE_BOOL: [False, True],
            FieldDescriptor.TYPE_STRING: TEXTS,
            FieldDescriptor.TYPE_BYTES: [b"", b"\xff", bytes(4096)],
        }.get(field.type, FLOATS)
    )


def well_formed(message):
    """Each tensor that is still well formed, with its contents."""
    for part in parts(message):
        if isinstance(part, pb.Tensor):
            try:
                yield part, decode_tensor("", part)
            except WireError:
                continue


def _fill(tensor, array, shape):
    if math.prod(shape) <= MAX_ELEMENTS:
        fill_tensor(tensor, np.resize(array, shape))


def _change_tensor(random, message, donors):
    if not (found := [part for part in parts(message) if isinstance(part, pb.Tensor)]):
        _change_field(random, message, donors)
        return
    tensor = random.choice(found)
    array = next((array for _, array in well_formed(tensor)), None)
    if array is None or random.random() < 0.2:
        _set(random, tensor, random.choice(tensor.DESCRIPTOR.fields))
    else:
        with np.errstate(all="ignore"):
            random.choice([_retype, _reshape, _poke, _poke])(random, tensor, array)


def _retype(random, tensor, array):
    fill_tensor(tensor, array.astype(np.float64).astype(random.choice([*DTYPES.values()])))


def _reshape(random, tensor, array):
    shape, at = list(array.shape), random.randint(0, array.ndim)
    shape[at : at + random.randint(0, 2)] = random.choice([[], [1], [random.choice(SIZES)]])
    if random.random() < 0.1:  # Beside a 0, a size needs no data.
        shape = [0, *shape[1:-1], 2**24][:: random.choice([1, -1])]
    _fill(tensor, array, shape)


def _poke(random, tensor, array):
    if array.dtype.kind in "iu":
        value = np.array(random.choice(random.choice([SIZES, INTEGERS])) % 2**64, np.uint64)
    else:
        value = np.array(random.choice(FLOATS))
    array = array.copy()
    if array.size:
        where = random.choice([random.randrange(array.size), -1, slice(None)])
        array.reshape(-1)[where] = value.astype(array.dtype)
    fill_tensor(tensor, array)


def _change_size(random, message, donors):
    """Changes a size wherever it appears, so that the tensors still agree with each other."""
    arrays = list(well_formed(message))
    if not (sizes := sorted({size for _, array in arrays for size in array.shape})):
        _change_field(random, message, donors)
        return
    old, new = random.choice(sizes), random.choice(SIZES)
    for tensor, array in arrays:
        _fill(tensor, array, [new if size == old else size for size in array.shape])


def _graft(random, message, donors):
    spares = list(parts(random.choice(donors))) if donors else []
    pairs = [(a, b) for a in parts(message) for b in spares if type(a) is type(b) is not pb.Tensor]
    if pairs:
        part, spare = random.choice(pairs)
        random.choice([part.CopyFrom, part.MergeFrom])(spare)
