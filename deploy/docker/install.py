"""Installs the project in the current folder beside a base image's torch and Triton.

pip is never told of those two. It would replace a build that is too old with PyPI's, which has no
ROCm, and could unpack one Triton over another, since AMD's has names such as `triton-rocm`.
"""

import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

FROM_THE_IMAGE = ("torch", "triton")


def release(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])


def pip_install(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", *arguments]
    subprocess.run(command, check=True)


def main() -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    others = []
    for requirement in project["dependencies"] + project["optional-dependencies"]["triton"]:
        name = re.split(r"[^\w.-]", requirement)[0]
        if name not in FROM_THE_IMAGE:
            others.append(requirement)
        elif release(found := importlib.import_module(name).__version__) < release(requirement):
            sys.exit(f"the base image has {name} {found}; mqa-server needs {requirement}")
    pip_install(*others)
    pip_install("--no-deps", "./kernels", "./client", ".")


if __name__ == "__main__":
    main()
