"""Dtypes and shapes, as several calls take them."""

from collections.abc import Iterable

from mqa_client.errors import InvalidArgument
from mqa_client.messages import build
from mqa_client.results import CallShape
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import Array


def check_flavour(blocks: Array, stored: str) -> None:
    """Raw bytes may come in any dtype, but not in one that says they mean something else."""
    name = dtype_name(blocks.dtype)
    if name != stored and (name.startswith("fp8_") or name in ("bfloat16", "float16")):
        raise InvalidArgument(f"the dtype of blocks is {name}; it must be {stored}, or raw bytes")


def dtype_name(dtype: object) -> str:
    """The wire's name for a NumPy or torch dtype, or for its name."""
    return getattr(dtype, "__name__", str(dtype)).removeprefix("torch.").replace("float8_", "fp8_")


def call_shapes(shapes: Iterable[CallShape]) -> list[pb.CallShape]:
    def fields(shape: CallShape) -> dict[str, object]:
        given = {name: value for name, value in vars(shape).items() if value is not None}
        return {
            n: dtype_name(value) if n.endswith("dtype") else value for n, value in given.items()
        }

    return [build(pb.CallShape, **fields(shape)) for shape in shapes]
