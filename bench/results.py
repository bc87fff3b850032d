"""The file in which each suite's latest rows are kept."""

import json
import os
import platform
import re
import subprocess
from dataclasses import asdict, dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path

from bench.paths import ROOT, SCRATCH
from bench.rows import Row


@dataclass(frozen=True)
class Measured:
    rows: list[Row]
    machine: dict[str, str]


def describe_machine() -> dict[str, str]:
    def output(*command: str | Path) -> str:
        return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    cpu = dict(re.findall(r"^\s*([^:]+):\s+(.*)$", output("env", "LC_ALL=C", "lscpu"), re.MULTILINE))
    virtual = f", under {cpu['Hypervisor vendor']}" if "Hypervisor vendor" in cpu else ""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    congestion_control = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    packages = {"PyTorch": "torch", "Ray": "ray", "NumPy": "numpy", "grpcio": "grpcio"}
    versions = {
        "Go": output("go", "env", "GOVERSION").removeprefix("go"),
        "grpc-go": output("go", "list", "-m", "-f", "{{.Version}}", "google.golang.org/grpc").removeprefix("v"),
        "Python": platform.python_version(),
    } | {name: version(package) for name, package in packages.items()}
    return {
        "CPU": f"{len(os.sched_getaffinity(0))} cores of {cpu['Model name']}{virtual}, shared by caller and server",
        "Memory": f"{memory:.0f} GiB",
        "System": f"Linux {platform.release().split('-')[0]}, {file_system()}, TCP {congestion_control}",
        "Software": ", ".join(f"{name} {number}" for name, number in versions.items()),
        "Date": date.today().isoformat(),
    }


def file_system() -> str:
    command: list[str | Path] = ["findmnt", "--noheadings", "--first-only", "--output", "FSTYPE", "--target", SCRATCH]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def load(path: Path) -> dict[str, Measured]:
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {name: Measured(list(map(Row.read, suite["rows"])), suite["machine"]) for name, suite in stored.items()}


def merge(path: Path, suite: str, measured: Measured) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(load(path) | {suite: measured}, default=asdict, indent=1))
    partial.replace(path)
