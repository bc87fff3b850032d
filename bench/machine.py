"""What the figures were measured on."""

import os
import platform
import re
import subprocess
from datetime import date
from importlib.metadata import version
from pathlib import Path

from bench.paths import ROOT, SCRATCH


def _output(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def file_system() -> str:
    return _output("findmnt", "--noheadings", "--first-only", "--output", "FSTYPE", "--target", SCRATCH)


def describe() -> str:
    cpu = dict(re.findall(r"^\s*([^:]+):\s+(.*)$", _output("env", "LC_ALL=C", "lscpu"), re.MULTILINE))
    virtual = f" under {cpu['Hypervisor vendor']}" if "Hypervisor vendor" in cpu else ""
    return (
        f"Measured on {date.today()}, on {len(os.sched_getaffinity(0))} cores of {cpu['Model name']}{virtual}, "
        f"with Linux {platform.release().split('-')[0]}, {file_system()}, "
        f"Go {_output('go', 'env', 'GOVERSION').removeprefix('go')}, Python {platform.python_version()} "
        f"and PyTorch {version('torch')}."
    )
