"""The self-test's report. docs/trust.md gives its format."""

import math
import platform
import sys
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

import torch

from mqa_kernels import Backend, Device
from mqa_kernels.conformance.selftest import Result, Speed
from mqa_server.version import VERSION

REPORT_VERSION = 1


@dataclass
class Report:
    device: Device
    backends: list[Backend]
    results: list[Result] = field(default_factory=list)
    bandwidth: float | None = None
    """Bytes a second."""
    stopped_by: str | None = None
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def passed(self) -> bool:
        return self.stopped_by is None and all(case.status == "passed" for case in self.results)

    def bandwidth_share(self, speed: Speed) -> float | None:
        return self.bandwidth and speed.bytes / speed.microseconds * 1e6 / self.bandwidth

    def document(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "passed": self.passed,
            "stopped_by": self.stopped_by,
            "started": self.started.isoformat(timespec="seconds"),
            "seconds": round((datetime.now(UTC) - self.started).total_seconds(), 1),
            "device": {
                "name": self.device.name,
                "arch": self.device.arch,
                "compute_units": self.device.compute_units,
                "read_bytes_per_second": self.bandwidth,
            },
            "versions": _versions(),
            "backends": self.backends,
            "cases": [self._case(result) for result in self.results],
        }

    def _case(self, result: Result) -> dict[str, Any]:
        error, limit = result.verdict.accuracy or (math.nan, None)
        speed = result.speed
        return {
            "group": result.group,
            "name": result.name,
            "backend": result.backend,
            "status": result.status,
            "error": error if math.isfinite(error) else None,  # JSON has no NaN.
            "limit": limit,
            "failure": result.verdict.failure,
            "speed": speed and asdict(speed) | {"bandwidth_share": self.bandwidth_share(speed)},
        }


def _versions() -> dict[str, str | None]:
    return {
        "mqa_server": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        # Whichever was used: on ROCm it comes in a distribution of another name.
        "triton": getattr(sys.modules.get("triton"), "__version__", None),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
    }
