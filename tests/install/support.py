"""New virtual environments that borrow this one's third-party packages, and mock wheels."""

import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path


class Environment:
    """Its pip sees only the folder `index`. It lacks the packages that match `without`."""

    def __init__(self, folder, index, without="$^"):
        self.folder, self.venv = folder, folder / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.venv], check=True)
        (self.packages,) = self.venv.glob("lib/*/site-packages")
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if not re.search(f"mqa|{without}", path.name):
                (borrowed / path.name).symlink_to(path)
        (self.packages / "borrowed.pth").write_text(str(borrowed))
        pip = self.venv / "bin/pip"
        pip.write_text(f'#!/bin/sh\nexec "{self.venv}/bin/python" -m pip "$@"\n')
        pip.chmod(0o700)
        ours = ("PIP_", "PYTHONPATH", "MAKE", "TRITON_")
        self._env = {name: text for name, text in os.environ.items() if not name.startswith(ours)}
        self._env |= {
            "PATH": f"{self.venv}/bin:{os.environ['PATH']}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(index),
            "PIP_CACHE_DIR": str(folder / "cache"),
        }

    def run(self, *command, cwd=None, succeeds=True):
        """What the command prints."""
        result = subprocess.run(
            command,
            cwd=cwd or self.folder,
            env=self._env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert (result.returncode == 0) == succeeds, result.stdout
        return result.stdout

    def installed(self):
        """Names and versions, less the borrowed."""
        return dict(path.stem.split("-") for path in self.packages.glob("*.dist-info"))


def mock_wheel(folder, name, version, files, requires=()):
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {each}" for each in requires]
    files = files | {
        f"{stem}.dist-info/METADATA": "\n".join(fields),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        f"{stem}.dist-info/RECORD": "",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path
