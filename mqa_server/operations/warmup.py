"""Calls that compile and check a cache's kernels, and leave its bytes alone.

A call launches every kernel that some batch of its shape could need, if only with an empty grid.
So one row that sees no key, and one token for slot -1, stand for every batch.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np

from mqa_kernels import InvalidArgument
from mqa_kernels.checks import check_choice, check_int
from mqa_kernels.formats.floats import FP8_BY_DTYPE, dtype_named
from mqa_kernels.quantized.parts import parts_for
from mqa_server.caches.registry import Handle
from mqa_server.caches.spec import Spec
from mqa_server.engine.staging import TensorType
from mqa_server.errors import at
from mqa_server.operations.call import Call, Execution, Payload, Step
from mqa_server.operations.families import FAMILIES
from mqa_server.operations.family import CallShape, FloatName
from mqa_server.operations.transfers import Write

MAX_SHAPES = 16


def check_shapes(spec: Spec, shapes: Sequence[CallShape]) -> None:
    """Refuses shapes that no call on such a cache could have."""
    check_int("the number of shapes to warm", len(shapes), 0, MAX_SHAPES)
    family = FAMILIES[spec.kind]
    for number, shape in enumerate(shapes):
        with at(f"warm[{number}]"):
            check_choice("tokens_dtype", shape.tokens_dtype, _token_types(spec))
            family.row_types(spec, shape)
            for other in FAMILIES.values():
                for option in set(other.shape_options) - set(family.shape_options):
                    if getattr(shape, option):
                        raise InvalidArgument(
                            f"{option} is set; it is for {other.spec.noun}, not {spec.noun}"
                        )


def warmup_calls(handle: Handle, spec: Spec, shapes: Sequence[CallShape]) -> Iterator[Call]:
    """For shapes that `check_shapes` has passed."""
    family, empty_row = FAMILIES[spec.kind], np.zeros((1, 1), np.int32)
    step = Step({"block_tables": empty_row, "context_lens": empty_row[0]}, np.array([-1]))
    writes = ((shape.tokens_dtype, shape.backend) for shape in shapes or [CallShape(heads=1)])
    for dtype, backend in dict.fromkeys(writes if spec.token_shapes else ()):
        token = _zeros(_token_types(spec)[dtype])
        yield Call(Write(), handle, step, 0, Execution(backend=backend), token)
    for shape in shapes:
        row, execution = _zeros(family.row_types(spec, shape)), Execution(backend=shape.backend)
        scalars = {"softcap": 1.0} if shape.softcap else {}
        for kind in family.operations:
            yield from kind.to_warm(Call(kind(), handle, step, 0, execution, row, scalars))


def _token_types(spec: Spec) -> dict[str, dict[str, TensorType]]:
    """The tensors of one token, for each `tokens_dtype` that the cache takes."""
    sizes = spec.token_shapes.items()
    types = {
        dtype: {name: TensorType(dtype_named(dtype), (1, *size)) for name, size in sizes}
        for dtype in get_args(FloatName)
    }
    if parts := parts_for(spec.block_layout):
        fp8 = FP8_BY_DTYPE.get(parts["keys"].dtype)
        token = {name: TensorType(part.dtype, (1, *part.shape)) for name, part in parts.items()}
        types[fp8.name if fp8 else "uint8"] = token
    return types


def _zeros(types: Mapping[str, TensorType]) -> dict[str, Payload]:
    return {name: Payload(kind, bytes(kind.nbytes)) for name, kind in types.items()}
