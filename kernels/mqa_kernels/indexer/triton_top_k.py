"""Launches the top-k kernel."""

from dataclasses import dataclass

import torch

from mqa_kernels.indexer.device_code import select_by_piles, select_by_radix
from mqa_kernels.indexer.device_code.top_k import top_k_kernel
from mqa_kernels.indexer.segments import MAX_CUT_ROWS, Ranges, Selection, empty_selection
from mqa_kernels.launch import LaunchSettings, launch


@dataclass(frozen=True)
class TopKConfig:
    block: int
    warps: int
    lanes: int
    block_size: int
    units: int
    round_cost: int
    max_cut_rows: int = MAX_CUT_ROWS

    @property
    def threads(self) -> int:
        return self.warps * self.lanes


def top_k(logits: torch.Tensor, ranges: Ranges, result: Selection) -> None:
    segments, rows, tables, block_size, backend = ranges
    settings, device, is_cut = segments.settings, segments.device, segments.rounds == 2
    chosen: LaunchSettings
    # `gluon` stands for AMD's kernels on every GPU, so that they can be checked there.
    if settings.radix and backend != "gluon":
        body, chosen, piles = select_by_radix.select, settings.radix, 0
    else:
        body, chosen, piles = select_by_piles.select, settings, segments.piles
    config = TopKConfig(
        settings.block, chosen.num_warps, settings.lanes, block_size,
        device.compute_units, settings.round_cost,
    )  # fmt: skip
    shortlists = logits.new_empty((segments.programs, piles), dtype=torch.int64)
    # Stand-ins take the place of unused tensors, so that one binary serves every call.
    kept = (
        empty_selection(segments.programs, segments.k, 0, device, slots=False) if is_cut else result
    )
    slots = result.indices if result.slots is None else result.slots
    rounds = [(logits, segments.programs), (kept.scores, len(rows))][: segments.rounds]
    for number, (source, programs) in enumerate(rounds):
        launch(
            top_k_kernel, programs, device, chosen,
            source, source.stride(0), rows, len(rows), int(is_cut), number,
            shortlists, piles, kept.indices, kept.scores,
            result.indices, result.indices.stride(0), result.scores, segments.padding,
            slots, int(result.slots is not None), result.nan_counts,
            tables, tables.shape[1], segments.k, body, config,
        )  # fmt: skip
