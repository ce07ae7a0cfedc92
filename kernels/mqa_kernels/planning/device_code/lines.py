"""Reading and writing the lines of a plan's tables. Columns that are not used are not loaded."""

import triton
import triton.language as tl

from mqa_kernels.planning.columns import Counts, Item, Row

ROW = tl.constexpr(len(Row._fields))
ITEM = tl.constexpr(len(Item._fields))


@triton.jit
def load_row(rows: tl.tensor, index: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """One that does not exist is empty."""
    line = rows + index * ROW
    return Row(
        tl.load(line, exists, other=0),
        tl.load(line + 1, exists, other=0),
        tl.load(line + 2, exists, other=0),
        tl.load(line + 3, exists, other=0),
        tl.load(line + 4, exists, other=0),
    )


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor, exists: tl.tensor) -> tl.tuple:
    line = items + index * ITEM
    return Item(
        tl.load(line, exists, other=0),
        tl.load(line + 1, exists, other=0),
        tl.load(line + 2, exists, other=0),
        tl.load(line + 3, exists, other=0),
        tl.load(line + 4, exists, other=0),
        tl.load(line + 5, exists, other=0),
        tl.load(line + 6, exists, other=0),
        tl.load(line + 7, exists, other=0),
        tl.load(line + 8, exists, other=0),
    )


@triton.jit
def load_counts(line: tl.tensor, exists: tl.tensor) -> tl.tuple:
    return Counts(
        tl.load(line, exists, other=0),
        tl.load(line + 1, exists, other=0),
        tl.load(line + 2, exists, other=0),
        tl.load(line + 3, exists, other=0),
    )


@triton.jit
def store_line(line: tl.tensor, columns: tl.tuple, exists: tl.tensor) -> None:
    for i in tl.static_range(len(columns)):
        tl.store(line + i, columns[i], exists)
