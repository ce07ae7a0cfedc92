"""Promises that need no GPU: the public surface, and imports that resolve and go one way."""

import ast
import importlib
import re
import sys

import pytest

from tests.contract.surface import PINNED, describe, surface
from tests.support import ROOT

FOLDERS = {"mqa_kernels": ROOT / "kernels", "mqa_client": ROOT / "client", "mqa_server": ROOT}
# The most specific entry applies. The command line is a client too.
MAY_IMPORT = {
    "mqa_client.wire": ["mqa_client.wire"],
    "mqa_client": ["mqa_client"],
    "mqa_kernels": ["mqa_kernels"],
    "mqa_server.cli": ["mqa_server", "mqa_kernels", "mqa_client"],
    "mqa_server": ["mqa_server", "mqa_kernels", "mqa_client.wire"],
}
MUST_NOT_IMPORT = {
    "mqa_client.transformers": ["triton"],
    "mqa_client": ["torch", "triton", "mqa_client.transformers"],
    "mqa_kernels": ["grpc", "google"],
    "mqa_server": [],
}


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def imports(source):
    """Each imported module and name, wherever the statement stands: in a function too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports must be absolute"
            yield from ((node.module, alias.name) for alias in node.names)


def resolve(module, name):
    imported = importlib.import_module(module)
    if name and not hasattr(imported, name):
        importlib.import_module(f"{module}.{name}")


def all_imports():
    for package, folder in FOLDERS.items():
        for path in (folder / package).rglob("*.py"):
            importer = ".".join(path.relative_to(folder).with_suffix("").parts)
            yield from ((importer, *imported) for imported in imports(path.read_text()))


def raised_limits(pinned, present):
    """Pinned defaults of limits that are higher today. Whatever passed before still passes."""
    limit = re.compile(r"(mqa_server\.Config\(\*, max_\w+)=(\d+)\)")
    today = {found[1]: int(found[2]) for found in map(limit.fullmatch, present) if found}
    then = filter(None, map(limit.fullmatch, pinned))
    return {found[0] for found in then if today.get(found[1], 0) > int(found[2])}


def test_the_public_surface_is_as_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), set(surface())
    lost, new = sorted(pinned - present - raised_limits(pinned, present)), sorted(present - pinned)
    assert not lost, "\n".join(["programs that use these would break:", *lost])
    assert not new, "\n".join(["pin these with `python -m tests.contract.surface`:", *new])


SAMPLE = """
from dataclasses import dataclass

class Base:
    def __init__(self):
        self.inherited = self._private = None

class Server(Base):
    def start(self):
        self.address, port = "localhost", 0

    def __enter__(self): ...

@dataclass
class SelectPlan:
    backend: str
    groups: list

    @property
    def split_kv(self): ...

class Failure(Exception):
    request_id = None
"""


@pytest.mark.parametrize(
    ("kind", "member"),
    [
        ("Server", "address"),
        ("Server", "inherited"),
        ("Server", "__enter__"),
        ("SelectPlan", "backend"),
        ("SelectPlan", "split_kv"),
        ("Failure", "request_id"),
    ],
)
def test_a_renamed_attribute_leaves_the_surface(kind, member, tmp_path, monkeypatch):
    def lines(module, source):
        (tmp_path / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        found = describe(kind, getattr(importlib.import_module(module), kind))
        del sys.modules[module]
        return set(found)

    before = lines("mqa_before", SAMPLE)
    assert f"{kind}.{member}" in before - lines("mqa_after", SAMPLE.replace(member, "renamed"))
    assert not {f"{kind}.{name}" for name in ("_private", "port", "groups")} & before


@pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only on Linux")
def test_every_import_resolves():
    found = {(module, name) for _, module, name in all_imports()}
    assert ("mqa_kernels.indexer", "triton_backend") in found
    for module, name in found:
        resolve(module, name)


def test_a_lazy_import_of_something_that_moved_is_caught():
    (lazy,) = imports("def warm_up():\n    from mqa_kernels.indexer import fp4_logits")
    with pytest.raises(ModuleNotFoundError):
        resolve(*lazy)


def test_imports_go_one_way():
    for importer, module, name in all_imports():
        imported = f"{module}.{name}" if name else module
        if imported.startswith("mqa_"):
            allowed = next(v for package, v in MAY_IMPORT.items() if within(importer, package))
            assert any(within(imported, package) for package in allowed), (importer, imported)
        forbidden = next(v for package, v in MUST_NOT_IMPORT.items() if within(importer, package))
        assert not any(within(imported, package) for package in forbidden), (importer, imported)
