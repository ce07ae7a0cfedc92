"""Compiles the kernels for a GPU, without one, and prints what each binary takes.

python -m tests.compile.report gfx942 gluon
"""

import argparse

from rich import box
from rich.console import Console
from rich.table import Table

from tests.compile.cases import cases_for
from tests.compile.chips import CHIPS, KIB
from tests.compile.driver import compile_launch

COLUMNS = {
    "warps": lambda binary: binary.warps,
    "registers": lambda binary: binary.registers,
    "occupancy": lambda binary: binary.occupancy or "",
    "LDS KiB": lambda binary: f"{binary.shared / KIB:.1f}",
    "stack": lambda binary: binary.stack,
    "load bytes": lambda binary: binary.load_bytes or "",
    "matrix instructions": lambda binary: " ".join(binary.matrix),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("arch", choices=CHIPS)
    parser.add_argument("words", nargs="*", help="only the cases whose names have all of these")
    args = parser.parse_args()

    chip = CHIPS[args.arch]
    title = f"{chip.arch}, compiled and inspected; {chip.shared_limit // KIB} KiB of LDS"
    table = Table("case", *COLUMNS, title=title, box=box.SIMPLE_HEAD)
    for name, launch in cases_for(chip.arch).items():
        if all(word in name for word in args.words):
            binary = compile_launch(chip, launch)
            table.add_row(name, *(str(figure(binary)) for figure in COLUMNS.values()))
    Console(width=260).print(table)


if __name__ == "__main__":
    main()
