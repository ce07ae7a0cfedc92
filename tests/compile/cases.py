"""What is compiled, and for which chips.

A binary takes seconds to compile. So the main shapes go to every chip, and each extreme one to
those where it comes nearest a limit. `report --all` compiles every case for a chip.
"""

from typing import NamedTuple

from tests.compile.calls import Attend, IndexWrite, KVWrite, Logits, TopK

ARCHS = ("gfx942", "gfx950", "gfx1250", "sm_90")


class Case(NamedTuple):
    call: Logits | IndexWrite | TopK | Attend | KVWrite
    archs: tuple[str, ...] = ARCHS


CASES = {
    "logits fp8": Case(Logits("fp8")),
    "logits fp8 shuffled, 128 heads, block 16, 2 GiB": Case(
        Logits("fp8", shuffled=True, heads=128, block_size=16, huge=True)
    ),
    "logits fp8, 32 heads, block 1": Case(
        Logits("fp8", heads=32, block_size=1), ("gfx942", "gfx950")
    ),
    "logits foreign fp8 shuffled": Case(Logits("foreign", shuffled=True), ("gfx942", "sm_90")),
    "logits fp4": Case(Logits("fp4")),
    "logits fp4 shuffled, 128 heads": Case(Logits("fp4", shuffled=True, heads=128)),
    "index write fp8 shuffled": Case(IndexWrite("fp8", shuffled=True)),
    "index write fp4": Case(IndexWrite("fp4")),
    "top-k": Case(TopK()),
    "unified 64, sinks, 2 GiB": Case(Attend(64, sinks=True, huge=True)),
    "unified 128 fp8, token scales": Case(
        Attend(128, "fp8", token_scales=True), ("gfx950", "sm_90")
    ),
    "unified 128 fp8 plain": Case(Attend(128, "fp8", order="plain"), ("gfx950",)),
    "unified 256, softcap, ALiBi, sinks": Case(
        Attend(256, sinks=True, softcap_and_alibi=True), ("gfx942", "sm_90")
    ),
    "paged decode 128 plain, block 16": Case(
        Attend(128, order="plain", block_size=16, heads=32, kernel="paged_decode")
    ),
    "kv write 128 fp8, token scales": Case(KVWrite(128, "fp8", token_scales=True)),
}


def cases_for(arch):
    return [name for name, case in CASES.items() if arch in case.archs]
