"""A batch whose tables and lengths stay on the device."""

from dataclasses import dataclass, fields

import torch

from mqa_kernels.checks import check_int, check_same_device, check_tensor
from mqa_kernels.errors import InvalidArgument
from mqa_kernels.planning.rows import MAX_CONTEXT, rows_per_sequence

INDEX_DTYPES = (torch.int32, torch.int64)
MAX_UNPLANNED_SEQUENCES = 512
"""A kernel that plans for itself holds all the lengths in its registers."""


@dataclass(frozen=True, kw_only=True)
class DeviceRows:
    """Like `Rows`, but it refers to the caller's int32 or int64 tensors and never reads them.

    Build one with a class method, which checks shapes. A plan checks the values, on the device.
    """

    num_rows: int
    max_query_len: int
    """The most rows that a sequence is expected to have. Too low a value costs only speed."""
    block_tables: torch.Tensor | None = None
    context_lens: torch.Tensor | None = None
    cu_seqlens_q: torch.Tensor | None = None
    row_sequences: torch.Tensor | None = None
    row_starts: torch.Tensor | None = None
    row_ends: torch.Tensor | None = None
    first_new: torch.Tensor | None = None
    num_keys: int | None = None
    """Where there are no block tables, how many keys lie end to end."""

    @classmethod
    def decode(
        cls, block_tables: torch.Tensor, context_lens: torch.Tensor, num_rows: int | None = None
    ) -> "DeviceRows":
        """As `Rows.decode`."""
        batch = _check("block_tables", block_tables, "batch", "max_blocks")
        num_rows = check_int(
            "num_rows", context_lens.numel() if num_rows is None else num_rows, 0, 2**31
        )
        next_n = rows_per_sequence(num_rows, batch)
        if context_lens.ndim == 2:
            _check("context_lens", context_lens, batch, next_n if batch else "next_n")
            lengths = {"row_ends": context_lens}  # Not flattened: that might copy.
        else:
            _check("context_lens", context_lens, batch)
            lengths = {"context_lens": context_lens}
        return cls(num_rows=num_rows, max_query_len=next_n, block_tables=block_tables, **lengths)  # type: ignore[arg-type]

    @classmethod
    def prefill(
        cls,
        block_tables: torch.Tensor,
        context_lens: torch.Tensor,
        cu_seqlens_q: torch.Tensor,
        num_rows: int,
        max_query_len: int | None = None,
    ) -> "DeviceRows":
        """As `Rows.prefill`. A small `max_query_len` spares a batch of decodes one launch."""
        batch = _check("block_tables", block_tables, "batch", "max_blocks")
        _check("context_lens", context_lens, batch)
        _check("cu_seqlens_q", cu_seqlens_q, batch + 1)
        num_rows = check_int("num_rows", num_rows, 0, 2**31)
        if num_rows and not batch:
            raise InvalidArgument(f"q has {num_rows} rows; block_tables has no sequence for them")
        longest = num_rows if max_query_len is None else max_query_len
        return cls(
            num_rows=num_rows,
            max_query_len=min(check_int("max_query_len", longest, 0, 2**31), num_rows),
            block_tables=block_tables,
            context_lens=context_lens,
            cu_seqlens_q=cu_seqlens_q,
        )

    @classmethod
    def ranges(
        cls,
        block_tables: torch.Tensor,
        row_sequences: torch.Tensor,
        row_starts: torch.Tensor,
        row_ends: torch.Tensor,
    ) -> "DeviceRows":
        """As `Rows.ranges`. A table must be valid from its rows' first key to their last."""
        _check("block_tables", block_tables, "batch", "max_blocks")
        rows = _check("row_starts", row_starts, "rows")
        _check("row_ends", row_ends, rows)
        _check("row_sequences", row_sequences, rows)
        return cls(
            num_rows=rows,
            max_query_len=rows,
            block_tables=block_tables,
            row_sequences=row_sequences,
            row_starts=row_starts,
            row_ends=row_ends,
        )

    @classmethod
    def contiguous(
        cls, row_starts: torch.Tensor, row_ends: torch.Tensor, num_keys: int
    ) -> "DeviceRows":
        """As `Rows.contiguous`."""
        rows = _check("row_starts", row_starts, "rows")
        _check("row_ends", row_ends, rows)
        return cls(
            num_rows=rows,
            max_query_len=rows,
            row_starts=row_starts,
            row_ends=row_ends,
            num_keys=check_int("the number of keys", num_keys, 0, MAX_CONTEXT),
        )

    def __len__(self) -> int:
        return self.num_rows


TENSOR_FIELDS = tuple(
    field.name for field in fields(DeviceRows) if field.type == torch.Tensor | None
)


def tensors_of(rows: DeviceRows) -> list[torch.Tensor | None]:
    return [getattr(rows, name) for name in TENSOR_FIELDS]


def check_rows_on(device: torch.device, rows: DeviceRows) -> None:
    check_same_device(device, **dict(zip(TENSOR_FIELDS, tensors_of(rows), strict=True)))


def _check(name: str, tensor: torch.Tensor, *shape: int | str) -> int:
    check_tensor(name, tensor, shape, INDEX_DTYPES)
    return tensor.shape[0]
