"""The live sequences: each one's row in the tables, its length, and whether a step has it."""

from array import array
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from mqa_client.errors import InvalidArgument
from mqa_client.sequences.batch import Batch
from mqa_client.sequences.checks import MAX_LENGTH, integer

_IDS = count()
"""No id is used twice in a process, so one that was freed, or is another manager's, is refused."""


class Roster:
    def __init__(self) -> None:
        self.rows: dict[int, int] = {}
        self.lengths = np.zeros(0, np.int64)
        self.in_step = np.zeros(0, np.bool_)
        self._unused: list[int] = []

    def add(self) -> tuple[int, int]:
        """Returns a new id, and its row."""
        if not self._unused:
            size = len(self.lengths)
            more = max(size, 8)
            self.lengths = np.pad(self.lengths, (0, more))
            self.in_step = np.pad(self.in_step, (0, more))
            self._unused.extend(reversed(range(size, size + more)))
        sequence = next(_IDS)
        self.rows[sequence] = row = self._unused.pop()
        return sequence, row

    def remove(self, sequence: int) -> None:
        self._unused.append(self.rows.pop(sequence))

    def row(self, sequence: Any) -> int:
        try:
            return self.rows[sequence]
        except (KeyError, TypeError):
            raise InvalidArgument(
                f"sequence is {sequence!r}; it must be from this object's new or fork, "
                "and not be freed"
            ) from None

    def idle_row(self, sequence: Any) -> int:
        if self.in_step[row := self.row(sequence)]:
            raise InvalidArgument(f"sequence {sequence} is in an open step, which must end first")
        return row

    def batch(self, new_tokens: Mapping[int, int]) -> Batch:
        """Checks all sequences at once, and one by one only to name the one at fault."""
        try:
            rows = np.fromiter(map(self.rows.__getitem__, new_tokens), np.int64, len(new_tokens))
            counts = np.frombuffer(array("I", list(new_tokens.values())), np.uint32)
        except (KeyError, TypeError, OverflowError):
            self._refuse(new_tokens)
            raise
        batch = Batch(rows, self.lengths[rows], counts.astype(np.int64))
        if batch.longest > MAX_LENGTH or np.count_nonzero(self.in_step[rows]):
            self._refuse(new_tokens)
        return batch

    def _refuse(self, new_tokens: Mapping[int, int]) -> None:
        for sequence, tokens in new_tokens.items():
            room = MAX_LENGTH - int(self.lengths[self.idle_row(sequence)])
            integer(f"new_tokens[{sequence}]", tokens, 0, room)
