"""Indexer logits beside DeepGEMM: `python -m benchmarks.logits [L1 L2 ...]`."""

import sys
from collections.abc import Iterator

import torch

from benchmarks.harness import Run, checked_error, chosen, print_setup, print_table, time_us
from benchmarks.index_workloads import WORKLOADS, Batch, Workload
from mqa_kernels import IndexLayout

ERROR_LIMIT = 1e-3
BACKENDS = ("gluon_hopper", "triton", "gluon")
"""The default first."""
OUR_LAYOUTS = {
    "shuffled": IndexLayout(shuffled=True),
    "FP4": IndexLayout(format="mxfp4"),
    "FP4 shuffled": IndexLayout(format="mxfp4", shuffled=True),
}


def checked(name: str, batch: Batch, run: Run) -> Run:
    checked_error(name, run()[batch.sample], batch.expected(), ERROR_LIMIT)
    return run


def compare(name: str, workload: Workload) -> dict[str, object]:
    plain = Batch(workload, IndexLayout())
    runs = {"DeepGEMM": checked("DeepGEMM", plain, plain.deepgemm_logits())}
    for backend in BACKENDS:
        runs[backend] = checked(backend, plain, plain.logits(schedule="balanced", backend=backend))
    runs["legacy split"] = checked("legacy split", plain, plain.logits(schedule="legacy"))
    if not workload.ragged:
        for who, layout in OUR_LAYOUTS.items():
            batch = Batch(workload, layout)
            runs[who] = checked(who, batch, batch.logits(schedule="balanced"))
    times = time_us(runs)
    cells = {who: times.get(who, "") for who in (*runs, *OUR_LAYOUTS)}
    return {
        "": name,
        "Work": workload.description,
        **cells,
        "Ratio": f"{times[BACKENDS[0]] / times['DeepGEMM']:.2f}",
    }


def sweep_split_kv(workload: Workload) -> Iterator[dict[str, object]]:
    batch = Batch(workload, IndexLayout())
    runs = {"default": checked("default", batch, batch.logits())}
    runs |= {str(split_kv): batch.logits(split_kv=split_kv) for split_kv in (1, 2, 4, 10)}
    first = runs["default"]()
    if not all(torch.equal(run(), first) for run in runs.values()):
        raise AssertionError("the logits depend on the split")
    for split_kv, time in time_us(runs).items():
        yield {"SplitKV": split_kv, "µs": time, "Bit-identical": "yes"}


if __name__ == "__main__":
    print_setup()
    workloads = chosen(WORKLOADS, sys.argv[1:])
    print_table("Logits, µs", (compare(*named) for named in workloads.items()))
    if "L6" in workloads:
        print_table("SplitKV on L6", sweep_split_kv(workloads["L6"]))
