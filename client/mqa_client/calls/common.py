"""The parts that the kernels' requests share."""

from mqa_client.errors import InvalidArgument
from mqa_client.messages import build
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import Array, TensorLike


def execution(split_kv: object, schedule: object, backend: object) -> pb.Execution:
    if split_kv is not None and schedule == "balanced":
        raise InvalidArgument(
            f"split_kv is {split_kv!r}; it cannot be set with the balanced (VarCtx) schedule"
        )
    return build(pb.Execution, split_kv=split_kv, schedule=schedule, backend=backend)


def new_tokens(**tensors: TensorLike | None) -> pb.NewTokens | None:
    if all(tensor is None for tensor in tensors.values()):
        return None
    return build(pb.NewTokens, **tensors)


def check_flavour(blocks: Array, stored: str) -> None:
    """Raw bytes may come in any dtype, but not in one that says they mean something else."""
    name = blocks.dtype.name.replace("float8_", "fp8_")
    if name != stored and (name.startswith("fp8_") or name in ("bfloat16", "float16")):
        raise InvalidArgument(f"the dtype of blocks is {name}; it must be {stored}, or raw bytes")
