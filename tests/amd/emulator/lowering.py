"""Rewrites the LLVM IR of an AMD kernel into IR for the host, which runs one lane.

Arithmetic and control flow stay as they are. Whatever touches memory or other lanes, or exists only
on AMD's chips, becomes a call of the runtime. Anything else is refused.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

_KEPT = set(
    """add sub mul udiv sdiv urem srem shl lshr ashr and or xor fneg fadd fsub fmul fdiv icmp fcmp
    trunc zext sext fptrunc fpext fptoui fptosi uitofp sitofp ptrtoint inttoptr bitcast freeze
    extractelement insertelement shufflevector extractvalue insertvalue getelementptr select phi
    br ret""".split()  # noqa: SIM905
)
_SPACES = {"1": "global", "3": "lds", "4": "global"}
_BITS = {"void": 0, "half": 16, "bfloat": 16, "float": 32, "ptr": 64, "{ i32, i32 }": 64}
_HEADER_BYTES = 16
"""Of a `Call` in runtime/call.h."""

_TYPE = r"<\d+ x \w+>|\{ [\w, ]+ \}|\w+"
_POINTER = r"ptr addrspace\((?P<space>\d)\) (?P<pointer>.+?)"
_LOAD = re.compile(rf"load (?:volatile )?(?P<type>{_TYPE}), {_POINTER}, align (?P<align>\d+)")
_STORE = re.compile(rf"store (?:volatile )?(?P<value>.+?), {_POINTER}, align (?P<align>\d+)")
_ATOMIC = re.compile(rf"atomicrmw (?P<op>\w+) {_POINTER}, (?P<value>(?P<type>\w+) \S+) \w+, .*")
_CALL = re.compile(rf"call [a-z ]*?(?P<type>{_TYPE}) @(?P<name>[\w.]+)\((?P<operands>.*)\)")
_KERNEL = re.compile(r"define amdgpu_kernel void @\w+\((.*)\)[^()]*(?:\(.*\)[^()]*)?\{")

# Metadata, and promises to the optimizer. Some would be false here, where LDS starts at null.
_ANNOTATIONS = re.compile(
    r",? ![\w.]+ !\d+| #\d+| syncscope\(\"[\w-]+\"\)| +;.*"
    r"| (?:captures|dereferenceable|range|nofpclass|initializes)\((?:[^()]|\(.*?\))*\)"
    r"| (?:tail|inreg|nonnull|noundef|nofree|readonly|writeonly|readnone|inbounds)\b"
    r"|(?<=getelementptr) (?:inbounds )?nuw|(?<!,) align \d+"
)
_TYPE_SUFFIXES = re.compile(r"(\.(v\d+)?(i|f|bf|p)\d+)$")


class UnknownInstruction(Exception):
    pass


class Lowered(NamedTuple):
    ir: str
    """Defines `void @enter(ptr)`, which takes the kernel's arguments in slots of eight bytes."""
    parameters: list[str]
    """Their LLVM types."""


def lower(ir: str, is_implemented: Callable[[str], bool]) -> Lowered:
    """`is_implemented` says whether the runtime has a symbol."""
    module = _Module(is_implemented)
    body, parameters, inside = [], [], False
    for number, original in enumerate(ir.splitlines(), 1):
        line = _ANNOTATIONS.sub("", original)
        if kernel := _KERNEL.fullmatch(line):
            parameters, inside = _split(_flatten(kernel[1])), True
            body.append(f"define internal void @kernel({', '.join(parameters)}) {{")
        elif line.startswith(("define", "@")) and not line.startswith("@global_smem "):
            raise UnknownInstruction(f"a function or variable beside the kernel: {line}")
        elif inside and line.startswith(" "):
            body.append(module.instruction(line, number))
        elif inside:
            body.append(line)  # A label, or the closing brace.
            inside = line != "}"
    types = [_type_of(parameter) for parameter in parameters]
    return Lowered("\n".join([*body, _entry(types), *module.definitions.values()]), types)


class _Module:
    """Collects the functions that the lowered instructions call."""

    def __init__(self, is_implemented: Callable[[str], bool]) -> None:
        self.definitions: dict[object, str] = {}
        self._is_implemented = cache(is_implemented)

    def instruction(self, line: str, number: int) -> str:
        target, text = re.fullmatch(r" +(%\S+ = )?(.*)", line).groups("")
        opcode = text.split()[0]
        if opcode in _KEPT or opcode == "fence":
            return f"  {target}{_flatten(text)}"
        if call := _CALL.fullmatch(_flatten(text)):
            name, result, operands = call["name"], call["type"], _split(call["operands"])
            if name.startswith("llvm.amdgcn."):
                name, operands = _as_selected(name.removeprefix("llvm.amdgcn."), operands)
            else:
                return f"  {target}{self._portable_call(name, result, operands)}"
        else:
            name, result, operands = _memory_access(text)
        return f"  {target}{self._runtime_call(name, result, operands, number)}"

    def _portable_call(self, name: str, result: str, operands: list[str]) -> str:
        """LLVM's own intrinsics mean the same on the host, unless they touch memory."""
        types = [*map(_type_of, operands)]
        if not name.startswith("llvm.") or "ptr" in types:
            raise UnknownInstruction(name)
        # AMD's v_max and v_min put -0 below +0. The host's do so only under these other names.
        name = re.sub(r"^llvm\.(max|min)num\.", r"llvm.\1imumnum.", name)
        self.definitions[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {result} @{name}({', '.join(operands)})"

    def _runtime_call(self, name: str, result: str, operands: list[str], line: int) -> str:
        symbol, types = self._symbol(name), [*map(_type_of, operands)]
        adapter = f'"{symbol} {result}({", ".join(types)})"'
        if adapter not in self.definitions:
            self.definitions[symbol] = f"declare void @{symbol}(ptr)"
            self.definitions[adapter] = _adapter(adapter, symbol, result, types)
        return f"call {result} @{adapter}({', '.join([f'i32 {line}', *operands])})"

    def _symbol(self, name: str) -> str:
        """Drops type suffixes one by one, since some names end in a type of their own."""
        stem, has_suffix = name, True
        while has_suffix:
            if self._is_implemented(symbol := f"amdgcn_{stem.replace('.', '_')}"):
                return symbol
            stem, has_suffix = _TYPE_SUFFIXES.subn("", stem)
        raise UnknownInstruction(name)


def _memory_access(text: str) -> tuple[str, str, list[str]]:
    """The runtime's name for a load, store or atomic, its result type and its operands."""
    access = _LOAD.fullmatch(text) or _STORE.fullmatch(text) or _ATOMIC.fullmatch(text)
    if not access or access["space"] not in _SPACES:
        raise UnknownInstruction(text)
    space, pointer = _SPACES[access["space"]], f"ptr {_flatten(access['pointer'])}"
    if access.re is _LOAD:
        return f"load.{space}", access["type"], [pointer, f"i32 {access['align']}"]
    if access.re is _STORE:
        return f"store.{space}", "void", [access["value"], pointer, f"i32 {access['align']}"]
    return f"atomic.{access['op']}.{space}", access["type"], [pointer, access["value"]]


def _as_selected(name: str, operands: list[str]) -> tuple[str, list[str]]:
    """LLVM selects the unscaled MFMA when both scales are the constant 0. That scales by 1."""
    if name.startswith("mfma.scale.") and operands[6] == operands[8] == "i32 0":
        operands = [*operands[:5], "i32 0", "i32 127", "i32 0", "i32 127"]
    return name, operands


def _flatten(text: str) -> str:
    """The host has one address space. A buffer's descriptor is two words, and LDS starts at 0."""
    text = text.replace("ptr addrspace(8)", "i128").replace("@global_smem", "null")
    return re.sub(r" addrspace\(\d\)", "", text)


def _split(operands: str) -> list[str]:
    """At the commas that are outside any vector or constant expression."""
    return [x.strip() for x in re.findall(r"(?:<[^>]*>|\((?:[^()]|\(.*?\))*\)|[^,])+", operands)]


def _type_of(operand: str) -> str:
    return re.match(_TYPE, operand)[0]


def _size_of(kind: str) -> int:
    """In bytes. A vector of i1 is packed."""
    vector = re.fullmatch(r"<(\d+) x (\w+)>", kind)
    count, element = vector.groups() if vector else (1, kind)
    bits = element[1:] if re.fullmatch(r"i\d+", element) else _BITS.get(element)
    if bits is None:
        raise UnknownInstruction(f"an operand of type {kind}")
    return -(-int(count) * int(bits) // 8)


def _adapter(name: str, symbol: str, result: str, operands: list[str]) -> str:
    """A function that lays its operands out as a `Call`, and returns what the runtime put there."""
    slots, end = [], _HEADER_BYTES
    for kind in (result, *operands):
        slots.append((end, _size_of(kind)))
        end += -(-_size_of(kind) // 8) * 8
    table = f'@"slots of {name[1:]}'
    fields = [(0, f"ptr {table}"), (8, f"i32 {len(operands)}"), (12, "i32 %line")]
    values = [f"{kind} %operand{n}" for n, kind in enumerate(operands)]
    fields += [(offset, value) for (offset, _), value in zip(slots[1:], values, strict=True)]
    words = ", ".join(f"i32 {number}" for slot in slots for number in slot)
    lines = [
        f"{table} = private constant [{2 * len(slots)} x i32] [{words}]",
        f"define internal {result} @{name}({', '.join(['i32 %line', *values])}) {{",
        f"  %call = alloca [{end} x i8], align 8",
    ]
    for offset, value in fields:
        lines.append(f"  %at{offset} = getelementptr i8, ptr %call, i32 {offset}")
        lines.append(f"  store {value}, ptr %at{offset}, align 4")
    lines.append(f"  call void @{symbol}(ptr %call)")
    if result == "void":
        return "\n".join([*lines, "  ret void", "}"])
    lines.append(f"  %result_at = getelementptr i8, ptr %call, i32 {_HEADER_BYTES}")
    lines.append(f"  %result = load {result}, ptr %result_at, align 8")
    return "\n".join([*lines, f"  ret {result} %result", "}"])


def _entry(types: list[str]) -> str:
    lines = ["define void @enter(ptr %slots) {"]
    for n, kind in enumerate(types):
        lines.append(f"  %slot{n} = getelementptr i64, ptr %slots, i32 {n}")
        lines.append(f"  %argument{n} = load {kind}, ptr %slot{n}")
    arguments = ", ".join(f"{kind} %argument{n}" for n, kind in enumerate(types))
    return "\n".join([*lines, f"  call void @kernel({arguments})", "  ret void", "}"])
