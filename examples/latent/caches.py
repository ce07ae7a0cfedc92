"""A model's caches on the server, and the blocks that its sequences hold in them."""

from contextlib import ExitStack
from typing import Any
from uuid import uuid4

from mqa_client import Client, CompressorCache, IndexCache, LatentCache

BLOCK_TOKENS = 128
"""A block covers this many tokens at every ratio, so one block table serves all the caches."""


class Caches(ExitStack):
    """Creates caches for sequences of up to `lengths` tokens, and deletes them on exit."""

    def __init__(self, client: Client, lengths: list[int], format: str) -> None:
        super().__init__()
        self.client, self.format = client, format
        self.num_blocks = sum(-(-length // BLOCK_TOKENS) for length in lengths)
        self.free = list(range(self.num_blocks))
        self.tables: list[list[int]] = [[] for _ in lengths]
        self.lengths = [0] * len(lengths)

    def latent(self, *, layers: int, ratio: int = 1) -> LatentCache:
        return self._paged(self.client.create_latent_cache, layers, ratio, format=self.format)

    def index(self, *, layers: int, ratio: int = 1) -> IndexCache:
        return self._paged(self.client.create_index_cache, layers, ratio)

    def state(self, **spec: int) -> CompressorCache:
        return self._create(
            self.client.create_compressor_cache, num_blocks=len(self.tables), **spec
        )

    def append(self, counts: dict[int, int]) -> tuple[dict[str, Any], list[int]]:
        """Adds so many tokens to each sequence. Returns the step's batch, and their positions."""
        positions, slots, cu_seqlens_q = [], [], [0]
        for sequence, count in counts.items():
            table, start = self.tables[sequence], self.lengths[sequence]
            for position in range(start, start + count):
                if position % BLOCK_TOKENS == 0:
                    table.append(self.free.pop())
                positions.append(position)
                slots.append(table[-1] * BLOCK_TOKENS + position % BLOCK_TOKENS)
            self.lengths[sequence] += count
            cu_seqlens_q.append(len(slots))
        tables = [self.tables[sequence] for sequence in counts]
        batch = {
            "block_tables": tables,
            "context_lens": [self.lengths[sequence] for sequence in counts],
            "cu_seqlens_q": cu_seqlens_q,
            "slots": slots,
            # Only V4's layers read these two.
            "entry_tables": tables,
            "state_ids": list(counts),
        }
        return batch, positions

    def _paged(self, create: Any, layers: int, ratio: int, **spec: str) -> Any:
        size = {"num_blocks": self.num_blocks, "block_size": BLOCK_TOKENS // ratio}
        return self._create(create, layers=layers, **size, **spec)

    def _create(self, create: Any, **spec: Any) -> Any:
        cache = create(f"transformers-{uuid4().hex}", **spec)
        self.callback(cache.delete)
        return cache
