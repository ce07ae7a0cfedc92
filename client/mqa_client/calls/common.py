"""The parts that the kernels' requests share."""

from mqa_client.errors import InvalidArgument
from mqa_client.messages import build
from mqa_client.wire import service_pb2 as pb
from mqa_client.wire.tensors import TensorLike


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
