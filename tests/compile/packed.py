"""The kernel that reads AITER's page offsets."""

from dataclasses import dataclass

import torch

from mqa_kernels import Device
from mqa_kernels.aiter.packed_batch import PackedBatch, launch_lengths
from tests.compile.calls import Call


@dataclass(frozen=True)
class PackedLengths(Call):
    sharded: bool = False
    """With every option: by row, with int64 offsets and with last-page lengths."""

    def __call__(self) -> None:
        offsets = torch.zeros(2, dtype=torch.int64 if self.sharded else torch.int32)
        optional = offsets if self.sharded else None
        batch = PackedBatch(
            num_rows=2,
            max_seqlen_q=2,
            qo_indptr=offsets,
            kv_indptr=offsets,
            kv_indices=offsets,
            last_page_lens=optional,
            global_indptr=optional,
        )
        launch_lengths(batch, 1, Device.of("cpu"))
