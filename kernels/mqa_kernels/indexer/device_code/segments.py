"""Which scores a top-k program takes. Each program works that out from the rows' lengths."""

import triton
import triton.language as tl

from mqa_kernels.planning.device_code.lines import load_row


@triton.jit
def find_segment(
    rows: tl.tensor, num_rows: tl.tensor, k: tl.tensor, is_second: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """This program's row, the first program of that row in the first round, and their number."""
    if num_rows <= CONFIG.lanes:  # Then no warp waits for another.
        found = _find(tl.arange(0, CONFIG.lanes), rows, num_rows, k, is_second, CONFIG)
    else:
        found = _find(tl.arange(0, CONFIG.max_cut_rows), rows, num_rows, k, is_second, CONFIG)
    return found >> 22, found >> 11 & 0x7FF, found & 0x7FF


@triton.jit
def _find(
    index: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.tensor,
    k: tl.tensor,
    is_second: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Packs the three results into 9, 11 and 11 bits of a word, so that one sum brings them."""
    program = tl.program_id(0)
    lines = load_row(rows, index, index < num_rows)
    lengths = lines.end - lines.start
    longest, share = tl.max(lengths), tl.sum(tl.cdiv(lengths, CONFIG.units))
    # The two rounds take equally long when a segment is as long as all that a row keeps.
    size = tl.sqrt(1.0 * longest * k).to(tl.int32) + 2  # Rounded up, whatever its error.
    size = tl.maximum(tl.maximum(size, share), CONFIG.block)
    pays = longest - size - 1.0 * k * longest / size >= CONFIG.round_cost
    counts = tl.where(pays, tl.maximum(tl.cdiv(lengths, size), 1), 1) * (index < num_rows)
    firsts = tl.cumsum(counts) - counts
    is_own = tl.where(
        is_second, index == program, (firsts <= program) & (program < firsts + counts)
    )
    return tl.sum(tl.where(is_own, index << 22 | firsts << 11 | counts, 0))
