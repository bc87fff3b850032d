"""Builds the Go server into the wheel."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BINARY = "src/optstate/bin/optstate"


def build_server(project: Path) -> None:
    """Compiles cmd/optstate into the package's source tree."""
    repository = project.resolve().parent.parent
    if not (repository / "go.mod").exists():
        raise RuntimeError("the wheel holds the Go server, so build it in a clone of the whole repository")
    if not shutil.which("go"):
        raise RuntimeError("the wheel holds the Go server, so building it needs `go` on PATH: https://go.dev/dl")
    command = ["go", "build", "-o", str(project.resolve() / BINARY), "./cmd/optstate"]
    subprocess.run(command, cwd=repository, env={**os.environ, "CGO_ENABLED": "0"}, check=True)


class ServerHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_server(Path(self.root))
        build_data["artifacts"].append(f"/{BINARY}")
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
