"""Faults that users of such kernels have met, each with an input and its exact answer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from mqa_kernels.conformance.faults import attention, indexer, top_k
from mqa_kernels.conformance.variants import Layout
from mqa_kernels.device import Backend, Device
from mqa_kernels.formats.floats import E4M3FN, FP8_BY_DTYPE, SmallFloat
from mqa_kernels.formats.index_layout import FORMAT_BY_DTYPE, IndexLayout
from mqa_kernels.formats.kv_layout import KVLayout


class Fault(NamedTuple):
    name: str
    layout: Layout
    rule_out: Callable[[Any, Device, Backend], None]
    """Takes the layout. Raises `Mismatch` if the back end has the fault."""


def fast_fp8(device: Device) -> SmallFloat:
    return device.native_fp8 or E4M3FN


def known_faults(device: Device) -> Iterator[Fault]:
    """Few layouts serve them all, because each costs seconds of compiling."""
    index = IndexLayout(format=FORMAT_BY_DTYPE[fast_fp8(device).dtype])
    yield Fault("logits: cache offset wraps", index, indexer.cache_offset_wraps)
    yield Fault("logits: output offset wraps", index, indexer.output_offset_wraps)
    for size in (64, 16):
        name = f"logits: table read per token, blocks of {size}"
        yield Fault(name, replace(index, block_size=size), indexer.table_read_per_token)
    for order in ("plain", "shuffled"):
        layout = replace(index, shuffled=order == "shuffled")
        yield Fault(f"logits: written {order}, read otherwise", layout, indexer.layouts_differ)
    yield Fault("logits: store runs past the row", index, indexer.store_runs_past_the_row)
    yield Fault("logits: empty batch", index, indexer.empty_batch)
    yield Fault("logits: bits follow the batch", index, indexer.bits_follow_the_batch)
    for dtype in FP8_BY_DTYPE:
        layout = IndexLayout(format=FORMAT_BY_DTYPE[dtype])
        yield Fault(f"logits: {layout.format} read as the other", layout, indexer.flavours_confused)

    yield Fault("top-k: padding row's length is negative", index, indexer.negative_length)
    yield Fault("top-k: radix bin overflows", index, top_k.radix_bin_overflows)
    yield Fault("top-k: ties follow thread order", index, top_k.ties_follow_thread_order)
    yield Fault("top-k: NaN becomes an index", index, top_k.nan_becomes_an_index)

    kv = KVLayout(kv_heads=1, head_dim=64, block_size=16)
    for kernel in ("unified", "paged_decode"):
        for name, case in (
            ("stale NaN leaks", attention.stale_nan_leaks),
            ("sink counted per split", attention.sink_counted_per_split),
            ("empty batch", attention.empty_batch),
        ):
            yield Fault(f"{kernel}: {name}", kv, partial(case, kernel=kernel))
    fp8_kv = replace(kv, dtype=fast_fp8(device).dtype)
    yield Fault("unified: cache offset wraps", fp8_kv, attention.cache_offset_wraps)
    if device.arch != "cpu":
        yield Fault("unified: FP8 sums drift at length", fp8_kv, attention.sums_drift)
    for dtype, flavour in FP8_BY_DTYPE.items():
        stored = replace(kv, dtype=dtype)
        yield Fault(f"write: {flavour.name} overflows", stored, attention.write_overflows)
