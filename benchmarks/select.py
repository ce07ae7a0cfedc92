"""Logits and top-k beside DeepGEMM and FlashInfer: `python -m benchmarks.select [L1 L2 ...]`."""

import sys

import torch

from benchmarks.harness import checked_error, chosen, print_setup, print_table, time_us
from benchmarks.index_workloads import WORKLOADS, Batch, K, Workload
from mqa_kernels import IndexLayout, reference_top_k

SELECT_WORKLOADS = {name: WORKLOADS[name] for name in ("L1", "L2", "L3", "L4", "L6")}


def compare(name: str, workload: Workload) -> dict[str, object]:
    batch = Batch(workload, IndexLayout())
    runs = {
        "DeepGEMM + FlashInfer": batch.peers_select(),
        "ours": batch.select(),
        "our logits alone": batch.logits(schedule="balanced"),
    }
    pick, expected = batch.sample, batch.expected()
    best = expected.topk(K).values
    for who in ("DeepGEMM + FlashInfer", "ours"):
        # The peers do not mask a row's end, so a key past it counts as the least of the best.
        scores = expected.gather(1, runs[who]()[pick].long())
        scores = scores.where(scores.isfinite(), best[:, -1:])
        checked_error(who, scores.sort(descending=True).values, best, 1e-2)
    exact = reference_top_k(runs["our logits alone"]()[pick], batch.rows[pick], K)
    if not torch.equal(runs["ours"]()[pick], exact):
        raise AssertionError("our selection is not the exact top k of our logits")

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result_bytes = 2 * runs["ours"]().nbytes  # Indices and scores.
    scratch = torch.cuda.max_memory_allocated() - before - result_bytes
    times = time_us(runs)
    ratio = f"{times['ours'] / times['DeepGEMM + FlashInfer']:.2f}"
    return {
        "": name,
        "Work": workload.description,
        **times,
        "Ratio": ratio,
        "Scratch, MiB": scratch / 2**20,
    }


if __name__ == "__main__":
    print_setup()
    workloads = chosen(SELECT_WORKLOADS, sys.argv[1:])
    print_table(f"Select the top {K}, µs", (compare(*named) for named in workloads.items()))
