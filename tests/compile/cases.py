"""What is compiled for a chip.

A binary takes seconds to compile. So each launch setting is compiled once, with the options that
take the most registers, and only a few shapes are compiled with other options too.
"""

from collections.abc import Hashable, Iterator
from functools import cache
from itertools import product

from tests.compile.calls import (
    Attend,
    Call,
    Copies,
    Gather,
    IndexWrite,
    KVWrite,
    Logits,
    Planning,
    QuantizedWrite,
    TopK,
    UnplannedLogits,
)
from tests.compile.chips import CHIPS
from tests.compile.latent import latent_calls
from tests.compile.latent_writes import WRITER_CALLS
from tests.compile.launches import Launch, launches_of
from tests.compile.packed import PackedLengths

ARCHS = ("gfx942", "gfx950", "gfx1250", "sm_90")
BACKENDS = ("triton", "gluon", "gluon_hopper")


def _demanding() -> Iterator[Call]:
    """The first call to make a launch setting is its case."""
    for backend, heads in product(BACKENDS, (128, 64, 32)):
        shape = {"backend": backend, "heads": heads, "huge": True}
        block_size = 64 if backend == "gluon_hopper" else 16
        yield Logits("fp8", shuffled=True, block_size=block_size, **shape)
        yield Logits("foreign", shuffled=True, block_size=16, **shape)
        yield Logits("fp8", foreign_queries=True, shuffled=True, **shape)
        yield Logits("fp4", shuffled=True, **shape)
    blocks = (("shuffled", None), ("plain", 16), ("plain", 64))
    for backend, head_dim, element, (order, block_size), group in product(
        BACKENDS, (32, 64, 128, 256), ("bf16", "fp8"), blocks, (8, 16, 32, 64)
    ):
        yield Attend(
            head_dim,
            element,
            order,
            block_size,
            token_scales=element == "fp8" and backend != "gluon_hopper",
            huge=True,
            heads=8 * group,
            sinks=True,
            softcap_and_alibi=True,
            backend=backend,
        )
    yield from (IndexWrite("fp8", shuffled=True), KVWrite(128, "fp8", token_scales=True), TopK())
    yield from (TopK(backend="gluon"), Copies(), QuantizedWrite("fp8", shuffled=True, huge=True))
    yield from latent_calls(BACKENDS)
    yield from WRITER_CALLS
    yield from (PackedLengths(), PackedLengths(sharded=True))
    yield Gather("fp8", shuffled=True, huge=True)
    yield from (
        Planning(form) for form in ("decode", "ends", "prefill", "ranges", "contiguous", "host")
    )
    yield from (
        Planning(form, attention=True, int64=True) for form in ("decode", "prefill", "host")
    )


def _other_code() -> Iterator[Call]:
    """Common shapes in small pools, and options that take another way through a kernel."""
    for backend in ("triton", "gluon"):
        yield Logits("fp8", backend=backend)
        yield Logits("fp8", heads=32, block_size=1, backend=backend)
        yield Logits("fp4", backend=backend)
        yield Attend(64, sinks=True, backend=backend)
        yield Attend(
            128, order="plain", block_size=16, heads=32, kernel="paged_decode", backend=backend
        )
        yield Attend(128, "foreign", order="plain", backend=backend)
        yield Attend(128, "f16", order="shuffled_keys", block_size=16, backend=backend)
        yield Attend(128, "fp8", order="shuffled_keys", kernel="paged_decode", backend=backend)
        yield Attend(64, "fp8", block_size=16, token_scales=True, backend=backend)
        yield Attend(64, block_size=16, backend=backend)
        yield Logits("fp8", block_size=16, shuffled=True, backend=backend)
    yield from (Logits(element, backend="gluon_hopper") for element in ("fp8", "fp4"))
    yield Attend(64, sinks=True, backend="gluon_hopper")
    yield Attend(128, "f16", order="shuffled_keys", block_size=48, backend="gluon_hopper")
    yield Attend(64, "foreign", order="plain", block_size=1, backend="gluon_hopper")
    yield Attend(80, order="plain", block_size=16)
    yield Attend(192, order="plain", block_size=1, value_head_dim=128)
    yield Attend(96, "fp8")
    yield UnplannedLogits("fp8", shuffled=True, block_size=16, huge=True, heads=63)
    yield UnplannedLogits("fp4", block_size=16, heads=63)
    yield UnplannedLogits("fp4", shuffled=True, heads=63, backend="gluon_hopper")
    yield IndexWrite("fp4")


@cache
def cases_for(arch: str) -> dict[str, Launch]:
    """By name. A launch that several calls share is there once."""
    chip = CHIPS[arch]
    cases: dict[Hashable, Launch] = {}
    for call in _demanding():
        for launch in launches_of(chip, call):
            cases.setdefault(launch.setting, launch)
    for call in _other_code():
        for launch in launches_of(chip, call):
            is_the_calls_own = launch.reads_cache or isinstance(call, IndexWrite)
            if is_the_calls_own and launch.backend == call.backend:
                cases.setdefault((call, launch.setting), launch)
    named: dict[str, Launch] = {}
    for launch in cases.values():
        name = str(launch)
        named[f"{name} again" if name in named else name] = launch
    return named
