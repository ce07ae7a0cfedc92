"""Compiles the kernels for a GPU, without one, and prints what each binary takes.

python -m tests.compile.report gfx942
"""

import argparse
import json
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table

from tests.compile.binary import inspect
from tests.compile.cases import CASES, cases_for
from tests.compile.chips import CHIPS, KIB
from tests.compile.driver import compiling_for


def compile_case(chip, name):
    """The binary of each launch that a case's call makes."""
    call = CASES[name].call
    with compiling_for(chip) as launched:
        call()
        return dict(zip(call.launches, map(inspect, launched), strict=True))


def as_table(chip, report):
    title = f"{chip.arch}, compiled and inspected; {chip.shared_limit // KIB} KiB of LDS"
    table = Table("case", "launch", title=title, box=box.SIMPLE_HEAD)
    columns = {
        "warps": lambda binary: binary.warps,
        "registers": lambda binary: binary.registers,
        "occupancy": lambda binary: binary.occupancy or "",
        "LDS KiB": lambda binary: f"{binary.shared / KIB:.1f}",
        "spills": lambda binary: binary.spills,
        "stack": lambda binary: binary.stack,
        "parked scalars": lambda binary: binary.parked_scalars,
        "load bytes": lambda binary: binary.load_bytes or "",
    }
    for heading in columns:
        table.add_column(heading, justify="right")
    table.add_column("matrix instructions")
    for name, binaries in report.items():
        for launch, binary in binaries.items():
            figures = (str(figure(binary)) for figure in columns.values())
            table.add_row(name, launch, *figures, "\n".join(binary.matrix))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("arch", choices=CHIPS)
    parser.add_argument("--all", action="store_true", help="also the cases that CI leaves out")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args()

    chip = CHIPS[args.arch]
    names = CASES if args.all else cases_for(chip.arch) or CASES
    report = {name: compile_case(chip, name) for name in names}
    if args.json:
        print(json.dumps(report, default=asdict))
    else:
        Console(width=220).print(as_table(chip, report))


if __name__ == "__main__":
    main()
