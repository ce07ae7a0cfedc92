"""Runs the self-test and the benchmarks on this card, beside AITER if it is installed.

It writes one report, which is complete up to the last workload even if the run is stopped.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.amd.contests import entries
from mqa_kernels import Device

_ROOT = Path(__file__).parents[2]
_OUTPUT_CHARACTERS = 4000


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.amd", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these workloads, and no self-test")
    parser.add_argument("--output", type=Path, default=Path("amd-report.json"))
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, at a tiny size")
    parser.add_argument(
        "--seconds", type=int, default=1800, help="for a workload. AITER compiles on first use"
    )
    options = parser.parse_args(arguments)
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("torch finds no GPU. On an AMD card it must be ROCm's build")
    where = "cpu" if options.dry_run else "cuda"
    device = Device.of(where)
    known = entries(device)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no workload {unknown[0]}; choose from {' '.join(known)}")

    report = {"finished": False, "dry_run": options.dry_run, **_setup(device), "workloads": {}}

    def save() -> None:
        options.output.write_text(json.dumps(report, indent=2, ensure_ascii=False) + "\n")

    try:
        save()
    except OSError as error:
        parser.error(f"cannot write {options.output}: {error.strerror}")
    is_right = True
    if not options.names:
        report["selftest"] = _selftest("cpu" if options.dry_run else "gpu")
        is_right = report["selftest"]["passed"]
    for name in options.names or known:
        save()
        print(f"{name}: {known[name].description}", flush=True)
        ours = _measure(name, "ours", where, options.seconds)
        theirs = _measure(name, "AITER", where, options.seconds) if report["aiter"] else {}
        report["workloads"][name] = {"work": known[name].description, "results": ours | theirs}
        is_right &= not any("failure" in result for result in ours.values())
        for who, result in (ours | theirs).items():
            print(f"    {who}:", result.get("failure") or f"{result['microseconds']:.1f} µs")
    report["finished"] = True
    save()
    print(f"{'PASSED' if is_right else 'FAILED'}. Please send us {options.output}.")
    return 0 if is_right else 1


def _setup(device: Device) -> dict[str, Any]:
    """AITER is not imported here: that can compile, or crash."""
    packages = metadata.packages_distributions()

    def versions(module: str) -> str | None:
        found = sorted({f"{name} {metadata.version(name)}" for name in packages.get(module, ())})
        return ", ".join(found) or ("of unknown version" if find_spec(module) else None)

    return {
        "device": {"name": device.name, "arch": device.arch, "compute_units": device.compute_units},
        "hip": torch.version.hip,
        **{module: versions(module) for module in ("torch", "triton", "aiter")},
    }


def _selftest(device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "selftest.json")
        command = ["-c", "from mqa_server.cli import app; app()", "selftest"]
        run = subprocess.run([sys.executable, *command, f"--device={device}", f"--output={path}"])
        if path.exists():
            return json.loads(path.read_text())
    return {"passed": False, "stopped_by": f"exit status {run.returncode}, with no report"}


def _measure(name: str, side: str, where: str, seconds: int) -> dict[str, dict[str, Any]]:
    """By contender. A child process runs them, because on ROCm a bad access aborts it."""
    with tempfile.NamedTemporaryFile("r") as lines, tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.amd.measure", name, side, where, lines.name],
            cwd=_ROOT,
            env=os.environ | {"HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1"},  # Dumps take tens of GB.
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            ending = child.wait(seconds) and f"exit status {child.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"no end in {seconds} seconds"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With any compilers that it has started.
        results = {result.pop("contender"): result for result in map(json.loads, lines)}
        if ending:
            output.seek(0)
            printed = output.read().decode(errors="replace")[-_OUTPUT_CHARACTERS:]
            results[f"the process ({side})"] = {"failure": ending, "output": printed}
    return results


if __name__ == "__main__":
    sys.exit(main())
