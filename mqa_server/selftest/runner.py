"""Runs the self-test's cases in a child process, because on ROCm a bad access aborts it."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, Literal, NamedTuple

from mqa_kernels import Device
from mqa_kernels.conformance.results import DeviceLost
from mqa_kernels.conformance.selftest import Case, Outcome

_ENVIRONMENT = {
    "HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1",  # ROCr would dump the GPU's memory: tens of GB.
    "PYTHONFAULTHANDLER": "1",  # A fatal signal then prints the Python stack.
    "PYTHONUNBUFFERED": "1",
}
_MIN_START_SECONDS = 300
_EXIT_SECONDS = 10
_STDERR_BYTES = 8192


class Crash(NamedTuple):
    kind: Literal["signal", "exit", "device_lost", "hang"]
    stderr: str
    """The end of what the child wrote during the case."""
    signal: str | None = None
    exit_code: int | None = None


class Crashed(RuntimeError):
    def __init__(self, reason: str, crash: Crash) -> None:
        # The driver's message comes before the stack that Python prints.
        message = " ".join(crash.stderr.partition("Fatal Python error")[0].split())[-400:]
        super().__init__(f"{reason}: {message}" if message else reason)
        self.crash = crash


class Runner:
    """Keeps one child until it crashes. `list_cases` is pickled, and called in each child."""

    def __init__(
        self, device: Device, list_cases: Callable[[], Iterable[Case]], case_seconds: float
    ) -> None:
        self._job = (device, list_cases)
        self._seconds = case_seconds
        self._child: _Child | None = None

    def run(self, index: int) -> tuple[Outcome, Crash | None]:
        """Raises only if a child cannot start, which is no case's fault."""
        if self._child is None:
            self._child = _Child()
            try:
                self._child.call(self._job, max(self._seconds, _MIN_START_SECONDS))
            except Crashed as error:
                raise RuntimeError(f"no process can start to run the cases; {error}") from None
        try:
            return self._child.call(index, self._seconds), None
        except Crashed as error:
            self.close()
            return Outcome(None, str(error), "failed"), error.crash

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


class _Child:
    def __init__(self) -> None:
        self._stderr = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._connection, theirs = Pipe()
        arguments = (str(theirs.fileno()), str(os.getpid()))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mqa_server.selftest.child", *arguments],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=self._stderr,
                stderr=self._stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C must stop the run, and not look like a crash.
            )

    def call(self, request: object, seconds: float) -> Any:
        try:
            self._connection.send(request)
            if not self._connection.poll(seconds):
                self._signal(signal.SIGABRT)  # Makes it print where it is stuck.
                crash = Crash("hang", self._drain_stderr())
                raise Crashed(f"the process did not answer in {seconds:g} seconds", crash)
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._exit_error() from None
        stderr = self._drain_stderr()
        if isinstance(reply, DeviceLost):
            raise Crashed(str(reply), Crash("device_lost", stderr))
        return reply

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._connection.close()
        self._stderr.close()

    def _exit_error(self) -> Crashed:
        self._wait()
        code, stderr = self._process.returncode, self._drain_stderr()
        if code is None or code >= 0:
            crash = Crash("exit", stderr, exit_code=code)
            return Crashed(f"the process exited with status {code}", crash)
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return Crashed(f"the process was killed by {name}", Crash("signal", stderr, signal=name))

    def _signal(self, number: int) -> None:
        """Signals the compilers that the child has started, too."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, number)
            self._wait()

    def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # A process stuck in the driver cannot end.
            self._process.wait(_EXIT_SECONDS)

    def _drain_stderr(self) -> str:
        """Passes on what the child has written since the last call, and returns its end."""
        self._stderr.seek(max(0, os.fstat(self._stderr.fileno()).st_size - _STDERR_BYTES))
        text = self._stderr.read().decode(errors="replace")
        self._stderr.truncate(0)
        print(text, end="", file=sys.stderr, flush=True)
        return text
