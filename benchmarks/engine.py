"""A call as an engine makes it, with its lengths on the GPU: `python -m benchmarks.engine`."""

import statistics
import sys
import time
from collections.abc import Iterator, Mapping

import torch

from benchmarks import attention, index_workloads
from benchmarks.harness import Run, checked_error, print_setup, print_table, time_us
from mqa_kernels import (
    DeviceRows,
    IndexCache,
    IndexLayout,
    aiter,
    deep_gemm,
    plan_logits,
    plan_select,
    select,
)

LOGITS = ("L1", "L2", "L3", "L4", "L5")
ATTENTION = ("A8", "A2", "A6")


def eager_us(runs: Mapping[str, Run], rounds: int = 5, calls: int = 40) -> dict[str, float]:
    """Median wall time of a call and the wait for its end, on an idle GPU with a cold L2 cache."""
    evictor = torch.ones(64 << 20, device="cuda")
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            for _ in range(calls):
                evictor.sum()
                torch.cuda.synchronize()
                start = time.perf_counter()
                run()
                torch.cuda.synchronize()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) * 1e6 for name, seconds in times.items()}


def paged_logits(name: str) -> dict[str, object]:
    import deep_gemm as peer

    workload = index_workloads.WORKLOADS[name]
    batch, width = index_workloads.Batch(workload, IndexLayout()), max(workload.lens)
    ends = torch.from_numpy(batch.rows.ends).view(-1, workload.next_n).int().cuda()
    q, cache = batch.q.unflatten(0, (-1, workload.next_n)), batch.blocks.view(-1, 64, 1, 132)
    tables, out = batch.tables.cuda(), torch.empty(len(batch.q), width, device="cuda")
    units = peer.get_num_sms()

    def with_planning(library: object) -> Run:
        plan, score = library.get_paged_mqa_logits_metadata, library.fp8_paged_mqa_logits  # type: ignore[attr-defined]
        return lambda: score(q, cache, batch.weights, ends, tables, plan(ends, 64, units), width)

    def aiter_name() -> torch.Tensor:
        aiter.paged_mqa_logits(q, cache, batch.weights, out, ends, tables, width, KVBlockSize=64)
        return out

    runs = {
        "DeepGEMM": with_planning(peer),
        "ours": with_planning(deep_gemm),
        "AITER's name": aiter_name,
    }
    for who, run in [*runs.items()] * 3:  # The third call is a replay.
        checked_error(who, run()[batch.sample], batch.expected(), 1e-3)
    eager, graph = eager_us(runs), time_us(runs | {"kernel": batch.logits(schedule="balanced")})
    return {
        "": name,
        "Work": workload.description,
        "Kernel": graph.pop("kernel"),
        **{f"Eager: {who}": us for who, us in eager.items()},
        "Eager ratio": f"{eager['ours'] / eager['DeepGEMM']:.2f}",
        **{f"Graph: {who}": graph[who] for who in ("DeepGEMM", "ours")},
        "Graph ratio": f"{graph['ours'] / graph['DeepGEMM']:.2f}",
    }


def unified_attention(name: str, with_peer: bool) -> dict[str, object]:
    workload = attention.DECODE[name]
    batch = attention.Batch(workload)
    lens, tables = torch.tensor(workload.lens).int().cuda(), batch.tables.cuda()
    offsets, out = torch.from_numpy(batch.cu_seqlens_q).int().cuda(), torch.empty_like(batch.q)
    arguments = (batch.q, batch.keys, batch.values, out, offsets, 1, lens, max(workload.lens))
    options = (workload.head_dim**-0.5, True, (-1, -1), tables, 0.0, None, None, None)
    ours = {"ours": lambda: aiter.unified_attention(*arguments, *options)}
    peers = {"FlashInfer": batch.flashinfer(plans_each_call=True)} if with_peer else {}
    for who, run in [*(ours | peers).items()] * 3:
        limit = attention.OUR_ERROR_LIMIT if who in ours else attention.PEER_ERROR_LIMIT
        checked_error(who, run()[batch.sample], batch.expected(), limit)
    eager, graph = (
        eager_us(peers | ours),
        time_us(ours | {"kernel": batch.ours(batch.cache("plain"))}),
    )
    return {
        "": name,
        "Work": workload.description,
        "Kernel": graph["kernel"],
        **{f"Eager: {who}": us for who, us in eager.items()},
        "Graph: ours": graph["ours"],
    }


def ready_select(name: str) -> dict[str, object]:
    workload = index_workloads.WORKLOADS[name]
    batch = index_workloads.Batch(workload, IndexLayout())
    rows = DeviceRows.decode(batch.tables.cuda(), torch.tensor(workload.lens).cuda(), len(batch.q))
    plan = plan_select(batch.cache, rows, heads=index_workloads.HEADS, k=index_workloads.K)
    kernel = batch.select()

    def run() -> torch.Tensor:
        return select(batch.q, batch.weights, batch.cache, plan).indices

    if not all(torch.equal(run(), kernel()) for _ in range(3)):
        raise AssertionError("the two plans select differently")
    graph = time_us({"kernel": kernel, "ours": run})
    times = {"Kernel": graph["kernel"], "Eager": eager_us({"": run})[""], "Graph": graph["ours"]}
    return {"": name, "Work": workload.description, **times}


def planning() -> Iterator[dict[str, object]]:
    for batch, length, block_size in (
        (16, 2**15, 64),
        (64, 2**15, 16),
        (128, 2**17, 16),
        (64, 2**15, 1),
    ):
        cache = IndexCache.zeros(IndexLayout(block_size=block_size), 4096, "cuda")
        tables = torch.randint(
            4096, (batch, length // block_size), dtype=torch.int32, device="cuda"
        )
        rows = DeviceRows.decode(tables, torch.full((batch,), length, device="cuda"))
        plan = plan_logits(cache, rows, heads=64, schedule="balanced")
        plan.check()
        runs = {"": lambda plan=plan: plan.update() or plan.buffer}  # type: ignore[misc]
        times = {"Eager": eager_us(runs)[""], "Graph": time_us(runs)[""]}
        yield {"Batch": f"{batch} × {length // 1024}K, blocks of {block_size}", **times}


if __name__ == "__main__":
    print_setup()
    has_peer = "--no-flashinfer" not in sys.argv
    print_table("Paged logits with their planning, µs", map(paged_logits, LOGITS))
    print_table("unified_attention, µs", (unified_attention(name, has_peer) for name in ATTENTION))
    print_table("select with a ready plan, µs", map(ready_select, LOGITS[:4]))
    print_table("plan.update(), µs", planning())
