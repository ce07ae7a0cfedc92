"""The self-test's report. docs/self-checks.md gives its format."""

import json
import math
import os
import platform
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mqa_kernels import Backend, Device
from mqa_kernels.conformance.selftest import Case, Outcome, Speed
from mqa_server.selftest.runner import Crash
from mqa_server.version import VERSION

REPORT_VERSION = 1


class Result(NamedTuple):
    case: Case
    outcome: Outcome
    crash: Crash | None


@dataclass
class Report:
    device: Device
    backends: list[Backend]
    results: list[Result] = field(default_factory=list)
    running: Case | None = None
    finished: bool = False
    stopped_by: str | None = None
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome.status != "passed"]

    @property
    def passed(self) -> bool:
        return self.finished and not self.failures

    @property
    def bandwidth(self) -> float | None:
        """Bytes a second."""
        return next(filter(None, (result.outcome.bandwidth for result in self.results)), None)

    def bandwidth_share(self, speed: Speed) -> float | None:
        return self.bandwidth and speed.bytes / speed.microseconds * 1e6 / self.bandwidth

    def save(self, path: Path) -> None:
        """Leaves a whole report at `path`, even if the process or the machine dies meanwhile."""
        text = json.dumps(self.document(), indent=2, allow_nan=False) + "\n"
        if path.exists() and not path.is_file():  # A pipe or a device gets only the last report.
            if self.finished or self.stopped_by:
                path.write_text(text)
            return
        path = path.resolve()
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            with draft.open("w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except OSError:  # A file that is mounted into a container cannot be replaced.
            path.write_text(text)
            with suppress(OSError):
                draft.unlink()

    def document(self) -> dict[str, Any]:
        cases = [self._case(*result) for result in self.results]
        return {
            "version": REPORT_VERSION,
            "passed": self.passed,
            "finished": self.finished,
            "running": self.running and _identity(self.running),
            "stopped_by": self.stopped_by,
            "started": self.started.isoformat(timespec="seconds"),
            "seconds": round((datetime.now(UTC) - self.started).total_seconds(), 1),
            "device": {
                "name": self.device.name,
                "arch": self.device.arch,
                "compute_units": self.device.compute_units,
                "read_bytes_per_second": self.bandwidth,
            },
            "versions": self.versions,
            "backends": self.backends,
            # Readers of version 1 expect every entry of `cases` to name one of `backends`.
            "cases": [case for case in cases if case["backend"]],
            "device_checks": [case for case in cases if not case["backend"]],
        }

    def _case(self, case: Case, outcome: Outcome, crash: Crash | None) -> dict[str, Any]:
        error, limit = outcome.accuracy or (math.nan, None)
        speed = outcome.speed
        return _identity(case) | {
            "status": outcome.status,
            "error": error if math.isfinite(error) else None,  # JSON has no NaN.
            "limit": limit,
            "failure": outcome.failure,
            "crash": crash and crash._asdict(),
            "speed": speed and speed._asdict() | {"bandwidth_share": self.bandwidth_share(speed)},
        }

    @cached_property
    def versions(self) -> dict[str, str | None]:
        triton, packages = _triton() if set(self.backends) - {"torch"} else (None, None)
        return {
            "mqa_server": VERSION,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": triton,
            "triton_packages": packages,
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
        }


def _identity(case: Case) -> dict[str, Any]:
    return {"group": case.group, "name": case.name, "backend": case.backend}


def _triton() -> tuple[str | None, str | None]:
    """The full version of the Triton that is imported, and every package that installs one.

    AMD's fork has another package name, and a suffix that only the package's version shows.
    """
    names = sorted(set(metadata.packages_distributions().get("triton", ())))
    installed = {name: metadata.version(name) for name in names}
    packages = ", ".join(f"{name} {version}" for name, version in installed.items()) or None
    try:
        import triton
    except Exception:  # The cases that need it will fail, and give the reason.
        return None, packages
    matches = [version for version in installed.values() if version.startswith(triton.__version__)]
    return matches[0] if len(matches) == 1 else triton.__version__, packages
