"""Which scores a top-k program takes. Each program works that out from the rows' lengths."""

import triton
import triton.language as tl

from mqa_kernels.planning.device_code.lines import load_row


@triton.jit
def find_segment(
    rows: tl.tensor, num_rows: tl.tensor, k: tl.tensor, is_second: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """This program's row, the first program of that row in the first round, and their number."""
    index, program = tl.arange(0, CONFIG.max_cut_rows), tl.program_id(0)
    lines = load_row(rows, index, index < num_rows)
    lengths = lines.end - lines.start
    longest, total = tl.max(lengths), tl.sum(lengths.to(tl.int64))
    # The two rounds take equally long when a segment is as long as all that a row keeps.
    size = tl.sqrt(1.0 * longest * k).to(tl.int32) + 2  # Rounded up, whatever its error.
    size = tl.maximum(tl.maximum(size, tl.cdiv(total, CONFIG.units).to(tl.int32)), CONFIG.block)
    pays = longest - size - 1.0 * k * longest / size >= CONFIG.round_cost
    counts = tl.where(pays, tl.maximum(tl.cdiv(lengths, size), 1), 1) * (index < num_rows)
    firsts = tl.cumsum(counts) - counts
    is_own = tl.where(
        is_second, index == program, (firsts <= program) & (program < firsts + counts)
    )
    # One sum brings all three.
    found = tl.sum(tl.where(is_own, index.to(tl.int64) << 32 | firsts << 16 | counts, 0))
    return (found >> 32).to(tl.int32), found.to(tl.int32) >> 16, found.to(tl.int32) & 0xFFFF
