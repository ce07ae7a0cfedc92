"""Which decode kernels should wait for memory on AMD's cards. Prints the table of docs/amd.md.

TRITON_INTERPRET=0 python -m tests.compile.roofline gfx942
"""

import sys
from dataclasses import replace
from typing import NamedTuple

from tests.compile.calls import Attend, Call, Logits
from tests.compile.chips import CHIPS
from tests.compile.driver import compile_kernel
from tests.compile.latent import Dense, Sparse
from tests.compile.launches import launches_of
from tests.compile.loops import Turn, matrix_loops

BYTES_PER_CYCLE = {"gfx942": 5.3e12 / (304 * 4 * 2.1e9), "gfx950": 8e12 / (256 * 4 * 2.4e9)}
"""A SIMD's share of the peak bandwidth of an MI300X and an MI355X, at their peak clocks."""

DECODES = {
    "Logits, FP8": Logits("fp8", shuffled=True, huge=True),
    "Logits, FP4": Logits("fp4", shuffled=True, huge=True),
    "Attention, BF16, head 64": Attend(64, huge=True, sinks=True),
    "Attention, BF16, head 128": Attend(128, huge=True),
    "Attention, FP8, head 64": Attend(64, "fp8", huge=True, sinks=True),
    "Attention, FP8, head 128": Attend(128, "fp8", huge=True),
    "Dense latent, BF16": Dense("bfloat16"),
    "Dense latent, FP8": Dense("fp8"),
    "Sparse latent, FP8": Sparse("fp8"),
    "Sparse latent, 656 bytes": Sparse("fp8_656"),
    "Sparse latent, 584 bytes": Sparse("fp8_584", window=True),
    "Sparse latent, 584 bytes, fnuz": Sparse("fp8_584_fnuz", window=True),
}


class HotLoop(NamedTuple):
    turn: Turn
    load: float
    """The cycles of its arithmetic, over the cycles in which memory delivers its keys."""


def hot_loop(arch: str, backend: str, call: Call) -> HotLoop | None:
    """The loop for one row and whole tiles. None if the back end does not serve the call."""
    chip = CHIPS[arch]
    launches = [x for x in launches_of(chip, replace(call, backend=backend)) if x.reads_cache]
    if not launches:
        return None
    narrow = launches[0]
    turn = min(matrix_loops(compile_kernel(chip, narrow).asm["amdgcn"]), key=_cycles)
    # Not the bytes loaded: waves that load the same keys share them through the GPU's caches.
    key_bytes = narrow.settings.tile * narrow.bytes_per_key(chip) / narrow.settings.num_warps
    if turn.loaded < key_bytes:
        raise ValueError(f"{narrow} has a loop that loads {turn.loaded} of its {key_bytes} bytes")
    return HotLoop(turn, _cycles(turn) / (key_bytes / BYTES_PER_CYCLE[arch]))


def _cycles(turn: Turn) -> int:
    return turn.matrix_cycles + turn.vector_cycles


def main(arch: str) -> None:
    for name, call in DECODES.items():
        cells = [
            f"{x.turn.loaded / 1024:.1f} / {x.turn.matrix} / {x.turn.other} / {x.load:.0%}"
            if x
            else ""
            for x in (hot_loop(arch, backend, call) for backend in ("gluon", "triton"))
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
