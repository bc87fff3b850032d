"""Where the benchmark keeps things. Git ignores all that is under OUT."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OUT = ROOT / "bench" / "out"
OPTSTATE = OUT / "optstate"
DRIVER = OUT / "driver"
SCRATCH = Path(os.environ.get("OPTSTATE_BENCH_DISK", OUT)).resolve() / "optstate-bench-data"
DOCS = ROOT / "docs"
