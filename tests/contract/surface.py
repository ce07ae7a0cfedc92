"""Lists the public surface, a line to a promise: `python -m tests.contract.surface`.

A released line must never change or go. Run as a program, this prints the pinned lines and then
the new ones: write that to public_surface.txt.
"""

import ast
import importlib
import inspect
import textwrap
from pathlib import Path

import typer.main
from prometheus_client import CollectorRegistry

from mqa_client import IndexerArguments
from mqa_client.wire import service_pb2 as pb
from mqa_server.cli import app
from mqa_server.telemetry.metrics import Metrics

PINNED = Path(__file__).with_name("public_surface.txt")
PACKAGES = [
    "mqa_kernels",
    "mqa_kernels.aiter",
    "mqa_kernels.aiter.triton_mla",
    "mqa_kernels.deep_gemm",
    "mqa_kernels.flash_mla",
    "mqa_client",
    "mqa_client.snapshots",
    "mqa_client.transformers",
    "mqa_server",
]
# Plans are opaque: callers get them from functions, and read only these.
PLAN_FIELDS = {"backend", "schedule", "split_kv"}
MADE_BY_THE_CLIENT = ("Cache", "Pending", "SequenceStep", "Attachment")
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__len__", "__getitem__"}


def signature(name, function):
    """Each keyword has a line of its own, so that adding one changes no other line."""
    positional, keywords = [], []
    for parameter in inspect.signature(function).parameters.values():
        text = str(parameter.replace(annotation=parameter.empty))
        (keywords if parameter.kind == parameter.KEYWORD_ONLY else positional).append(text)
    return [f"{name}({', '.join(positional)})", *(f"{name}(*, {text})" for text in keywords)]


def assigned_attributes(kind):
    """Each `name` that a method of the class sets as `self.name`."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def public_members(kind):
    """What an instance has from this project's classes: methods, fields and attributes."""
    return {
        member
        for base in kind.__mro__
        if base.__module__.startswith("mqa_")
        for member in (*vars(base), *inspect.get_annotations(base), *assigned_attributes(base))
        if not member.startswith("_") or member in PROTOCOLS
    }


def is_function(value):
    return inspect.isfunction(value) or inspect.ismethod(value)


def describe(name, value):
    if is_function(value):
        return signature(name, value)
    if value is IndexerArguments:
        return [f"{name}.{key}" for key in value.__annotations__]
    if not inspect.isclass(value):
        return [name]
    members = public_members(value)
    if issubclass(value, Exception):
        lines = [f"{name} is a {base.__name__}" for base in value.__bases__]
    elif name.endswith("Plan"):
        lines, members = [], members & PLAN_FIELDS
    elif name.endswith(MADE_BY_THE_CLIENT) and "client" in name:
        lines = [name]
    else:
        lines = signature(name, value)
    for member in sorted(members):
        attribute = getattr(value, member, None)
        if is_function(attribute) and member not in PROTOCOLS:
            lines += signature(f"{name}.{member}", attribute)
        else:
            lines.append(f"{name}.{member}")
    return lines


def python_names():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            yield from describe(f"{package}.{name}", getattr(module, name))


def wire_names():
    for method in pb.DESCRIPTOR.services_by_name["MqaService"].methods:
        yield f"rpc {method.full_name}"
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            named = field.message_type or field.enum_type
            kind = named.name if named else field.type
            yield f"field {field.full_name} = {field.number}, type {kind}"
    for enum in pb.DESCRIPTOR.enum_types_by_name.values():
        yield from (f"enum {value.name} = {value.number}" for value in enum.values)


def command_line(group, path="mqa-server"):
    for name, command in group.commands.items():
        yield from (f"{path} {name} {option.opts[0]} {option.envvar}" for option in command.params)
        if hasattr(command, "commands"):
            yield from command_line(command, f"{path} {name}")


def metric_names():
    for name, metric in vars(Metrics(CollectorRegistry())).items():
        if name.startswith("_"):
            continue
        family = metric.describe()[0]
        yield f"{family.type} {family.name} {list(metric._labelnames)}"


def surface():
    return [
        *python_names(),
        *wire_names(),
        *command_line(typer.main.get_command(app)),
        *metric_names(),
    ]


if __name__ == "__main__":
    print(*dict.fromkeys([*PINNED.read_text().splitlines(), *surface()]), sep="\n")
