"""Loading scores four to a thread, which takes an address that is a multiple of 16 bytes."""

import triton
import triton.language as tl


@triton.jit
def split_off_edges(source: tl.tensor, length: tl.tensor, edge: tl.tensor) -> tl.tuple:
    """Parts a segment into a body of whole fours, and up to three scores at each end.

    Returns how many come before the body, the body, its length, and for each number in `edge` the
    position of that score outside the body and whether it exists.
    """
    head = tl.minimum((-source.to(tl.int64) >> 2).to(tl.int32) & 3, length)
    body, body_length = tl.multiple_of(source + head, 16), (length - head) // 4 * 4
    position = tl.where(edge < head, edge, edge + body_length)
    return head, body, body_length, position, edge < length - body_length


@triton.jit
def load_fours(body: tl.tensor, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Past the end they are NaN, which fails every comparison."""
    return tl.load(body + position, position < length, other=float("nan"))


@triton.jit
def unstack(fours: tl.tensor) -> tl.tuple:
    """One score to a thread at a time. Scans and scattered stores of four cross shared memory."""
    even, odd = fours.reshape(fours.shape[:-1] + (2, 2)).split()  # noqa: RUF005, Triton has no `*`
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth
