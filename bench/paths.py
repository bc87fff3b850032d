"""Where the benchmark keeps things. Git ignores all that is under OUT."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUT = ROOT / "bench" / "out"
OPTSTATE = OUT / "optstate"
DRIVER = OUT / "driver"
RESULTS = OUT / "results.json"
SCRATCH = Path(os.environ.get("OPTSTATE_BENCH_DISK", OUT)).resolve() / "optstate-bench-data"
PAGE = ROOT / "docs" / "performance.md"
CHART = ROOT / "docs" / "performance.svg"
