"""The lines of a plan's int32 tables. A field is a number, or a whole column, on host or device."""

from typing import Any, NamedTuple


class Row(NamedTuple):
    sequence: Any
    """Its line of the block tables, or -1 for a row whose results are left alone."""
    start: Any
    end: Any
    """An empty row is `[0, 0)`."""
    origin: Any
    """The key from which ALiBi measures, or that goes in column 0 of the logits."""
    shared_keys: Any
    """How many of its sequence's first keys are also those of the sequence before."""


class Item(NamedTuple):
    """One program's work: neighbouring rows that read the same keys, and some tiles of those."""

    first_row: Any
    row_count: Any
    """0 for the unused items at the end of the table."""
    sequence: Any
    first_tile: Any
    stop_tile: Any
    # The rest is for attention.
    first_end: Any
    """Row i of the item ends at `first_end + i`."""
    first_new: Any
    first_partial: Any
    """Row i leaves its partial result at `first_partial + i * splits`."""
    splits: Any


class Counts(NamedTuple):
    """What the scheduler made of one launch's rows."""

    items: Any
    merges: Any
    """Groups of rows that were split, and whose partial results must be merged."""
    partials: Any
    splits: Any
    """The most that any group got."""
