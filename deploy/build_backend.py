"""Hatchling, taught where mqa-server finds mqa-kernels and mqa-client, which no index holds.

Installed from source, it takes them from their folders. A built wheel cannot name a folder, so it
pins their versions. An editable install points at all three folders, and needs neither.
"""

import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from hatchling.build import *  # noqa: F403
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder

PARTS = ("kernels", "client")


class PinParts(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            # PyPI refuses a version with a local label, so no stranger's package can match.
            pins = [f"mqa-{part}=={self.metadata.version}+source" for part in PARTS]
            build_data["dependencies"].extend(pins)


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Any = None) -> str:
    """An installer resolves dependencies from this, before it builds the wheel."""
    _refuse_to_replace_the_single_wheel()
    builder = WheelBuilder(str(Path.cwd()))
    folders = [f"mqa-{part} @ {Path(part).resolve().as_uri()}" for part in PARTS]
    text = builder.config.core_metadata_constructor(builder.metadata, extra_dependencies=folders)
    info = Path(metadata_directory, f"{builder.artifact_project_id}.dist-info")
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(text, encoding="utf-8")
    return info.name


def _refuse_to_replace_the_single_wheel() -> None:
    """pip would install the two parts first, and then delete their files with the old server."""
    for server in distributions(name="mqa-server", path=[sysconfig.get_path("purelib")]):
        if any(file.parts[0] == "mqa_kernels" for file in server.files or ()):
            sys.exit(
                f"the installed mqa-server {server.version} holds the files of mqa-kernels and "
                "mqa-client, which an upgrade would delete; run `pip uninstall mqa-server` first"
            )
