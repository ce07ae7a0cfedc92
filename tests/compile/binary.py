"""What a compiled kernel's assembly and metadata say about it."""

import linecache
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

import mqa_kernels

# Queries are loaded too, so a load counts only if the debug information traces it to such a line.
_READS_CACHE = re.compile(
    r"tl\.load\((values|base|cache\.k|cache\.v) \+|gl\.load\((pointer|start) \+ offsets\)"
    r"|gl\.load\(keys_at\)|copy_async\((?!ring\.scales)|load\((codes_at|rope_at|_words)\("
)
_LOAD = re.compile(r"(global|buffer|flat)_load_|ld\.global|cp\.async\.(c[ag]|bulk\.tensor)")
_WATERFALL = re.compile(r"buffer_load.*\n(?:(?!\.LBB).*\n){0,12}?\s*s_cbranch_execnz")
_AMD_BYTES = {"dwordx4": 16, "b128": 16, "dwordx2": 8, "b64": 8, "dword": 4, "b32": 4}


@dataclass(frozen=True)
class Binary:
    warps: int
    registers: int
    """Vector registers to a thread, accumulators included."""
    occupancy: int | None
    """Waves to a SIMD, as far as registers allow. Only AMD's compiler reports it."""
    shared: int
    stack: int
    """Bytes of memory to a thread, for registers that were spilt."""
    matrix: list[str]
    cache_loads: list[int]
    """Bytes to a thread, for each instruction that loads cached keys or values."""
    pointer_loads: int
    """How many of those are not AMD's buffer loads, and so take a 64-bit address from each lane.

    Loads of single bytes are left out: those are of scales, with a neighbour's source line.
    """
    waterfalls: int
    """AMD's buffer loads that loop over the lanes, as their base is not known to be the same."""

    @property
    def load_bytes(self) -> int | None:
        """The cache is read in loads of at least this size, for 95% of its bytes.

        Not for all: an instruction that the compiler moved can take its neighbour's source line.
        """
        loads = self.cache_loads
        wide_enough = (n for n in loads if sum(m for m in loads if m >= n) >= 0.95 * sum(loads))
        return max(wide_enough, default=None)


def inspect(kernel: Any) -> Binary:
    amd = "amdgcn" in kernel.asm
    assembly = kernel.asm["amdgcn" if amd else "ptx"]
    load_bytes = _amd_load_bytes if amd else _nvidia_load_bytes
    loads = list(_cache_loads(assembly))
    return Binary(
        warps=kernel.metadata.num_warps,
        shared=kernel.metadata.shared,
        matrix=sorted(set(re.findall(r"\b(?:v_mfma|v_wmma|wgmma\.mma|mma\.sync)\S+", assembly))),
        cache_loads=[load_bytes(line) for line in loads],
        pointer_loads=sum("buffer_load" not in line for line in loads if load_bytes(line) > 1),
        waterfalls=len(_WATERFALL.findall(assembly)),
        **(_amd_usage(assembly) if amd else _nvidia_usage(kernel)),
    )


def _number(label: str, text: str) -> int:
    return int(re.search(rf"{re.escape(label)}:\s*(\d+)", text)[1])


def _amd_usage(assembly: str) -> dict[str, Any]:
    return {
        "registers": _number(".vgpr_count", assembly),
        "occupancy": _number("; Occupancy", assembly),
        "stack": _number(".private_segment_fixed_size", assembly),
    }


def _nvidia_usage(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    stack = _number("STACK", usage) + _number("LOCAL", usage)
    return {"registers": _number("REG", usage), "occupancy": None, "stack": stack}


def _cache_loads(assembly: str) -> Iterator[str]:
    files = {
        number: _in_this_checkout(Path(*re.findall(r'"(.*?)"', names)))
        for number, names in re.findall(r"\.file\s+(\d+)\s+(.*)", assembly)
    }
    # Within inline assembly, later lines of it count as later lines of the source.
    assembly = re.sub(r"(?s)// begin inline asm.*?// end inline asm", _first_place_only, assembly)
    source = ""
    for line in assembly.splitlines():
        if place := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line):
            source = linecache.getline(files[place[1]], int(place[2]))
        elif _LOAD.search(line) and _READS_CACHE.search(source):
            yield line


def _in_this_checkout(path: Path) -> str:
    """Triton's cache is keyed by source, so a binary may name a checkout that is long gone."""
    _, found, within = str(path).rpartition("/mqa_kernels/")
    return str(Path(mqa_kernels.__file__).parent / within if found else path)


def _first_place_only(match: re.Match[str]) -> str:
    head, place, rest = match[0].partition(".loc")
    return head + place + rest.replace(".loc", "")


def _amd_load_bytes(instruction: str) -> int:
    """Anything narrower than a word counts as 1."""
    return _AMD_BYTES.get(instruction.split()[0].rpartition("_")[2], 1)


def _nvidia_load_bytes(instruction: str) -> int:
    if "cp.async.bulk.tensor" in instruction:  # The copy engine moves whole units of 16 bytes.
        return 16
    if copy := re.search(r"cp\.async.*\], (\w+)", instruction):
        return int(copy[1], 0)
    lanes, bits = re.search(r"(?:\.v(\d))?\.[bfsu](\d+)\s", instruction).groups()
    return int(lanes or 1) * int(bits) // 8
