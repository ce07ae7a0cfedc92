"""The indices that come with a call."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mqa_kernels import InvalidArgument, KeyList, Rows
from mqa_kernels.checks import check_tensor
from mqa_kernels.planning.device_rows import INDEX_DTYPES
from mqa_server.engine.job import Inputs, Operands
from mqa_server.engine.staging import Array, Bytes, TensorType
from mqa_server.operations.call import Call, Step


class Listed(NamedTuple):
    type: TensorType
    rows_of: Callable[[Step], Rows]
    """The ranges in which they must lie."""

    @classmethod
    def of(cls, call: Call, rows: int, rows_of: Callable[[Step], Rows]) -> "Listed":
        check_tensor("indices", call.meta("indices"), (rows, "k"), INDEX_DTYPES)
        return cls(call.tensors["indices"].type, rows_of)

    @property
    def k(self) -> int:
        return self.type.shape[1]

    def checked_bytes(self, call: Call) -> Bytes:
        """A copy, because in a lane the client can still change the original."""
        given = call.tensors["indices"]
        copy = given._replace(data=bytes(given.data))
        _check_indices(copy.array(), self.rows_of(call.step))
        return copy.data

    def keys(self, operands: Operands, inputs: Inputs) -> KeyList:
        """The kernel that has passed its self-check is the one for int32."""
        indices = inputs.tensors["indices"].int()
        return KeyList(operands.cache, indices, plan=operands.plan, skips_outside=True)


def _check_indices(indices: Array, rows: Rows) -> None:
    """Two passes over good indices, unless some row starts after key 0."""
    is_within = indices.min(initial=0) >= -1 and (indices.max(1, initial=-1) < rows.ends).all()
    if is_within and not rows.starts.any():
        return
    is_outside = (indices < rows.starts[:, None]) | (indices >= rows.ends[:, None])
    if (is_bad := is_outside & (indices != -1)).any():
        row, column = np.unravel_index(is_bad.argmax(), is_bad.shape)
        low, high = rows.starts[row], rows.ends[row]
        raise InvalidArgument(
            f"indices[{row}, {column}] is {indices[row, column]}; it must be -1"
            + (f", or from {low} to {high - 1}" if low < high else ": the row has no keys")
        )
