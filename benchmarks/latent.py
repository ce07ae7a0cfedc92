"""Latent attention beside FlashMLA: `python -m benchmarks.latent [M1 S2 ...]`.

Planning is not timed, ours or the peers', except in the column `mqa_kernels.flash_mla`.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import get_args

from benchmarks.attention import OUR_ERROR_LIMIT, PEER_ERROR_LIMIT
from benchmarks.harness import Run, checked_error, chosen, print_setup, print_table, time_us
from benchmarks.latent_layer import LAYERS, Layer
from benchmarks.latent_workloads import BLOCK, DENSE, SPARSE, V4, Batch, Workload
from mqa_kernels import Backend, Device, LatentLayout, backends_for, flash_mla

Line = dict[str, object]
Compare = Callable[[Workload, str, Sequence[Backend]], Line]


def compare_attention(workload: Workload, device: str, backends: Sequence[Backend]) -> Line:
    batch = Batch(workload, device)
    ours: dict[str, Run] = {x: batch.ours(x) for x in backends}
    ours["mqa_kernels.flash_mla"] = batch.flash_mla(flash_mla, pads_heads=False)
    peers = {}
    if device != "cpu":
        peers["FlashMLA"] = batch.flash_mla(import_module("flash_mla"), pads_heads=True)
    expected = batch.expected()
    errors = [
        checked_error(who, run()[batch.sample], expected, OUR_ERROR_LIMIT)
        for who, run in ours.items()
    ]
    for who, run in peers.items():
        checked_error(who, run()[batch.sample], expected, PEER_ERROR_LIMIT)
    return timed(ours, peers, max(errors), device)


def compare_layer(workload: Workload, device: str, backends: Sequence[Backend]) -> Line:
    layer = Layer(workload, device)
    ours = {x: layer.ours(x) for x in backends}
    peers = {} if device == "cpu" else {"DeepGEMM + FlashInfer + FlashMLA": layer.peers()}
    errors = [
        layer.checked_error(who, chain, OUR_ERROR_LIMIT, gives_slots=False)
        for who, chain in ours.items()
    ]
    for who, chain in peers.items():
        layer.checked_error(who, chain, PEER_ERROR_LIMIT, gives_slots=True)
    return timed(ours, peers, max(errors), device)


def every_backend(device: str) -> list[Backend]:
    """The default comes first."""
    offered = backends_for(Device.of(device), LatentLayout())
    return ["torch"] if device == "cpu" else [x for x in offered if x != "torch"]


def timed(ours: Mapping[str, Run], peers: Mapping[str, Run], error: float, device: str) -> Line:
    """The ratio is that of our first back end."""
    times = time_us({**peers, **ours}, on_cpu=device == "cpu")
    line: Line = {**times}
    if peers:
        line["Ratio"] = f"{times[next(iter(ours))] / min(times[peer] for peer in peers):.2f}"
    return line | {"Our error": f"{error:.1e}"}


def shrunk(workload: Workload) -> Workload:
    lens = [length // 512 // BLOCK * BLOCK + BLOCK for length in workload.lens[:2]]
    return replace(workload, lens=lens, next_n=min(workload.next_n, 3), k=workload.k // 64)


TABLES: dict[str, tuple[Mapping[str, Workload], Compare]] = {
    "Dense decode": (DENSE, compare_attention),
    "The top 2048 of 32K keys": (SPARSE, compare_attention),
    "V4: a window of 128 and selected entries, of 584 bytes each": (V4, compare_attention),
    "A whole layer: both writes, select and sparse attention": (LAYERS, compare_layer),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the workloads to run; by default all")
    parser.add_argument(
        "--dry-run", action="store_true", help="only our calls, on the CPU and at a tiny size"
    )
    parser.add_argument(
        "--backend", action="append", choices=get_args(Backend), help="only these; by default all"
    )
    options = parser.parse_args(arguments)
    known = [name for workloads, _ in TABLES.values() for name in workloads]
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no workload {unknown[0]}; choose from {' '.join(known)}")
    if not options.dry_run:
        print_setup()
    device = "cpu" if options.dry_run else "cuda"
    backends = options.backend or every_backend(device)
    for title, (workloads, compare) in TABLES.items():
        if named := chosen(workloads, options.names):
            lines = (
                {"": name, "Work": work.description}
                | compare(shrunk(work) if options.dry_run else work, device, backends)
                for name, work in named.items()
            )
            print_table(f"{title}, µs" + options.dry_run * " (a dry run: not these sizes)", lines)


if __name__ == "__main__":
    main()
