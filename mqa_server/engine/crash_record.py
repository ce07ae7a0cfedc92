"""A file that says what is running on the device, for the next process to read.

On ROCm a bad memory access aborts the process at once, so nothing can be logged afterwards. Each
process keeps one mapped file, and holds a lock on it. A file whose lock is free was left by a
process that died. If it names a self-check, the file is kept, and that check is not run again.
"""

import fcntl
import json
import logging
import mmap
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mqa_kernels.conformance.results import DeviceLost

log = logging.getLogger(__name__)

_VERSION = 1
_BYTES = 1024


class CrashRecord:
    def __init__(self, folder: Path | None, software: str) -> None:
        """`software` names the GPU and the versions, so that an upgrade runs the check again."""
        self._software = software
        self._fatal_checks: dict[str, Path] = {}
        self._path = None
        self._memory = mmap.mmap(-1, _BYTES)
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            self._read_earlier(folder)
            descriptor, draft = tempfile.mkstemp(dir=folder)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, b" " * _BYTES)
            self._memory = mmap.mmap(descriptor, _BYTES)  # Its own descriptor keeps the lock.
            os.close(descriptor)
            self._path = Path(draft).rename(folder / f"running-{secrets.token_hex(8)}.json")
        self._idle = self.entry(None)
        self.note(self._idle)

    def entry(self, work: str | None, *, is_check: bool = False) -> bytes:
        """Made apart from `note`, so that a call that comes often pays for it once."""
        fields = {"version": _VERSION, "software": self._software, "work": work, "check": is_check}
        return json.dumps(fields).encode().ljust(_BYTES)

    def note(self, entry: bytes | None = None) -> None:
        self._memory[:] = entry or self._idle

    @contextmanager
    def checking(self, check: str, log_level: int = logging.INFO) -> Iterator[None]:
        log.log(log_level, "running a self-check", extra={"check": check})
        self.note(self.entry(check, is_check=True))
        try:
            yield
        except BaseException as error:
            if not isinstance(error, DeviceLost):
                self.note()
            raise
        self.note()

    def earlier_crash(self, check: str) -> str | None:
        if (path := self._fatal_checks.get(check)) is None:
            return None
        return f"an earlier process died in this check; delete {path} to run it again"

    def close(self) -> None:
        """Leaves the file if it names work, which then hung or broke the device."""
        if self._path and self._memory[:] == self._idle:
            self._path.unlink(missing_ok=True)
        self._memory = mmap.mmap(-1, _BYTES)

    def _read_earlier(self, folder: Path) -> None:
        for path in folder.glob("running-*.json"):
            # An OSError means that the file's process lives, or that another got here first.
            with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                record = json.load(file)
                if record["work"]:
                    log.error("an earlier process died", extra={"running": record["work"]})
                if not record["check"]:
                    path.unlink()
                elif record["software"] == self._software:
                    self._fatal_checks[record["work"]] = path
