"""Builds the runtime and the lowered kernels with clang. The libraries stay in Triton's cache."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from triton.runtime.cache import get_cache_manager

_RUNTIME = Path(__file__).parent / "runtime"
_CLANG = os.environ.get("EMULATOR_CLANG", "clang++")
# Not the host's own instruction set: AVX-512's conversion to bfloat16 flushes subnormals.
_FLAGS = ["-shared", "-fPIC", *["-march=x86-64-v3"] * (platform.machine() == "x86_64")]
# The process may have loaded older libraries than clang's.
_FLAGS += ["-static-libgcc"]
_RUNTIME_FLAGS = ["-std=c++20", "-O2", "-Wall", "-fvisibility=hidden", "-static-libstdc++"]
# The fortified longjmp refuses to move between stacks.
_RUNTIME_FLAGS += ["-U_FORTIFY_SOURCE"]
# Triton has optimized the kernel already, and a second pass would take longer than most runs.
_KERNEL_FLAGS = ["-O0", "-Wno-override-module", "-nostdlib++"]


@cache
def runtime() -> ctypes.PyDLL:
    """It runs one launch at a time, so its calls keep Python's lock."""
    sources = {path.name: path.read_text() for path in sorted(_RUNTIME.iterdir())}
    return ctypes.PyDLL(_build("runtime.so", sources, _RUNTIME_FLAGS), ctypes.RTLD_GLOBAL)


def load_kernel(ir: str) -> ctypes.PyDLL:
    runtime()  # The kernel finds its instructions there.
    return ctypes.PyDLL(_build("kernel.so", {"kernel.ll": ir}, _KERNEL_FLAGS))


def _build(name: str, sources: dict[str, str], flags: list[str]) -> str:
    command = [_CLANG, *_FLAGS, *flags, *(x for x in sources if not x.endswith(".h")), "-o", name]
    store = get_cache_manager(hashlib.sha256(repr((command[1:], sources)).encode()).hexdigest())
    if built := store.get_file(name):
        return built
    with tempfile.TemporaryDirectory() as folder:
        for source, text in sources.items():
            Path(folder, source).write_text(text)
        clang = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if clang.returncode:
            raise RuntimeError(f"clang cannot build {name}:\n{clang.stderr[:4000]}")
        return store.put(Path(folder, name).read_bytes(), name)
