"""What one turn of a kernel's loop does, counted in AMD's assembly for one wave of 64 lanes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

_LANES = 64
_BLOCK = re.compile(r"^(?:\.L(BB\w+):|; %(bb\.\d+):)", re.MULTILINE)
_LOAD_BYTES = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4, "short": 2, "byte": 1}
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt)_")


class Turn(NamedTuple):
    loaded: int
    """Bytes from memory."""
    matrix: int
    other: int
    """Every other instruction: vector, scalar, LDS, memory and waits."""
    matrix_cycles: int
    vector_cycles: int


class _Block(NamedTuple):
    counts: Counter
    successors: list[str]


def matrix_loops(assembly: str) -> list[Turn]:
    """Each innermost loop that has matrix instructions."""
    blocks, members = {}, defaultdict(set)
    parts = _BLOCK.split(assembly.partition(".Lfunc_end")[0])[1:]
    names = [label or comment for label, comment in zip(parts[::3], parts[1::3], strict=True)]
    for name, following, text in zip(names, [*names[1:], None], parts[2::3], strict=True):
        blocks[name] = _block(text, following)
        if "This Inner Loop Header" in text:
            members[name].add(name)
        elif header := re.search(r"in Loop: Header=(\w+)", text):
            members[header[1]].add(name)
    turns = (_usual_turn(header, own, blocks) for header, own in members.items() if header in own)
    return [turn for turn in turns if turn.matrix]


def _usual_turn(header: str, members: set[str], blocks: dict[str, _Block]) -> Turn:
    """The way round that does all the loads and products, and skips the masks for edges."""

    @cache
    def from_block(name: str) -> Counter:
        counts, successors = blocks[name]
        ways = [Counter() if x == header else from_block(x) for x in successors if x in members]
        return counts + max(ways, key=lambda way: (way["matrix"], way["loaded"], -way["other"]))

    return Turn(*(from_block(header)[field] for field in Turn._fields))


def _block(text: str, following: str | None) -> _Block:
    instructions = re.findall(r"^\t([a-z]\w+.*)", text, re.MULTILINE)
    counts = Counter()
    for instruction in instructions:
        counts.update(dict(_costs(instruction)))
    # A branch on an empty mask of lanes is taken only when there is nothing to do.
    targets = re.findall(r"s_(?:branch|cbranch_(?!execz)\w+) \.L(\w+)", text)
    falls_through = not instructions or not instructions[-1].startswith("s_branch")
    return _Block(counts, targets + [following] * falls_through)


def _costs(instruction: str) -> Iterator[tuple[str, int]]:
    name = instruction.split()[0]
    if name.startswith("v_mfma"):
        yield from (("matrix", 1), ("matrix_cycles", _matrix_cycles(instruction)))
        return
    yield "other", 1
    if name.startswith("v_"):  # A SIMD has 16 lanes, of which 4 do transcendentals.
        yield "vector_cycles", 16 if _TRANSCENDENTAL.match(name) else 4
    elif load := re.match(r"(?:buffer|global)_load_\w*?(dword(?:x\d)?|short|byte)", name):
        yield "loaded", _LANES * _LOAD_BYTES[load[1]]


def _matrix_cycles(instruction: str) -> int:
    """From the CDNA3 and CDNA4 manuals, for the 16 × 16 instructions that our kernels use."""
    if "_16x16x" not in instruction:
        raise ValueError(f"the cycles of {instruction} are not known")
    is_fp4 = "cbsz:4" in instruction and "blgp:4" in instruction
    return 32 if "f8f6f4" in instruction and not is_fp4 else 16
