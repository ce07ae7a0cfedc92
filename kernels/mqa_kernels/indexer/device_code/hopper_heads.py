"""On Hopper, which head of which row each column of a product stands for, and the sum over heads.

Four lanes share the columns of a key, two at a time. A lone row's heads thus fall into four
quarters, which are summed apart and then added as `(0 + 2) + (1 + 3)`. Several rows keep that
order, and so their bits, but give a lane more quarters of fewer rows. With four rows each lane has
one to itself, and nothing passes between lanes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mqa_kernels.device_code.gluon_paging import axes


@gluon.constexpr_function
def product_layout(columns: int, depth: int = 32) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.jit
def head_of(
    column: gl.tensor, PART: gl.constexpr, ROWS: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """A column's place among the padded heads of all rows. Four rows take two parts: 0 and 1."""
    HEADS: gl.constexpr = CONFIG.padded_heads
    lane = column // 2 % 4
    quarter = lane if ROWS == 1 else column // HEADS * 2 + (lane // 2 if ROWS == 2 else PART)
    return lane % ROWS * HEADS + column % HEADS // 8 * 8 + quarter * 2 + column % 2


@gluon.jit
def twice_relu(dots: gl.tensor) -> gl.tensor:
    """As in `weigh_heads`."""
    return dots + gl.abs(dots)


@gluon.jit
def sum_heads(terms: gl.tensor, head_weights: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """The weighted sums `[keys, ROWS]` of one part's `[keys, columns]`.

    The chain is spelt out, as a compiler may fuse a sum's products differently for each `ROWS`. Its
    order is the one that Triton 3.6 gives the Triton kernel.
    """
    terms, weights = gl.broadcast(terms, head_weights[None, :])
    terms, weights = _by_head(terms, ROWS), _by_head(weights, ROWS)
    quarters = gl.fma(terms[0], weights[0], terms[1] * weights[1])
    for i in gl.static_range(2, len(terms)):
        quarters = gl.fma(terms[i], weights[i], quarters)
    halves = gl.sum(quarters.reshape(64, 2, 2 * min(ROWS, 2)), axis=1)
    return halves if ROWS == 4 else gl.sum(halves.reshape(64, 2, ROWS), axis=1)


@gluon.jit
def _by_head(columns: gl.tensor, ROWS: gl.constexpr) -> gl.tuple:
    """For each head of a quarter in turn, `[keys, a lane's quarters, lanes]`."""
    PER_LANE: gl.constexpr = min(ROWS, 2)
    HEADS: gl.constexpr = columns.shape[1] // PER_LANE // 4
    columns = columns.reshape(64, PER_LANE, HEADS // 2, 4, 2).permute(0, 1, 3, 2, 4)
    return _unstack(columns.reshape(64, PER_LANE, 4, HEADS))


@gluon.jit
def _unstack(stack: gl.tensor) -> gl.tuple:
    """The slices along the last of four axes, in order."""
    if stack.shape[3] == 2:
        slices = gl.split(stack)
    else:
        halves = stack.reshape(stack.shape[0], stack.shape[1], 4, 2, stack.shape[3] // 2)
        low, high = gl.split(halves.permute(0, 1, 2, 4, 3))
        slices = _unstack(low) + _unstack(high)
    return slices


@gluon.jit
def score_axes(ROWS: gl.constexpr, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The key and the row of each result of `sum_heads`."""
    COLUMNS: gl.constexpr = min(ROWS, 2) * CONFIG.padded_heads
    terms = gl.full([64, COLUMNS], 0.0, gl.float32, product_layout(COLUMNS))
    weights = gl.full([COLUMNS], 0.0, gl.float32, gl.SliceLayout(0, terms.type.layout))
    SCORES: gl.constexpr = sum_heads(terms, weights, ROWS).type.layout
    key, row = axes(64, ROWS, SCORES)
    return key, row
