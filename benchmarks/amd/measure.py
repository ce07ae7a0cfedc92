"""Checks and times one side's calls on one workload, in a process of its own."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.amd.aiter_calls import in_aiter
from benchmarks.amd.contests import Contest, entries
from benchmarks.attention import PEER_ERROR_LIMIT
from benchmarks.harness import Run, time_us
from mqa_kernels import Device, aiter
from mqa_kernels.conformance.race import timed_backends

Result = dict[str, object]


def measure(contest: Contest, side: str, device: Device) -> Iterator[Result]:
    """`side` is "ours" or "AITER". A contender is named before it runs, since it may crash."""
    for who, (prepare, limit) in _contenders(contest, side, device).items():
        yield {"contender": who, "failure": "did not finish"}
        try:
            run = prepare()
            error = contest.error(who, run(), limit)
            time = time_us({who: run}, on_cpu=device.arch == "cpu")[who]
            yield {"contender": who, "microseconds": time, "error": error}
        except Exception as failure:
            yield {"contender": who, "failure": f"{type(failure).__name__}: {failure}"[-2000:]}


def _contenders(
    contest: Contest, side: str, device: Device
) -> dict[str, tuple[Callable[[], Run], float]]:
    """Ours are each back end, and the same calls as AITER gets, through `mqa_kernels.aiter`."""
    backends = timed_backends(device, contest.layout) if side == "ours" else []
    label, find = ("mqa_kernels.aiter", partial(getattr, aiter)) if backends else (side, in_aiter)
    found = {name: (partial(contest.ours, name), contest.limit) for name in backends}
    for name, call in contest.peers.items():
        # AITER's arguments are coarser than the reference's: its FP4 weights are bfloat16.
        found[f"{label}: {name}"] = (partial(call, find), PEER_ERROR_LIMIT)
    return found


def main(name: str, side: str, where: str, path: str) -> None:
    """Appends a line of JSON to `path` for each result. AITER prints to the standard output."""
    device = Device.of(where)
    contest = entries(device, tiny=where == "cpu")[name].prepare()
    with open(path, "a") as file:
        for result in measure(contest, side, device):
            print(json.dumps(result), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
