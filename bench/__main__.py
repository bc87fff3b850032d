"""Measures optstate beside its peers, checks every result, and rewrites each suite's table in docs/.

It needs Linux with user namespaces, iproute2 and util-linux, 16 GiB of free memory and 20 GiB of disk. The data
goes under bench/out, or under $OPTSTATE_BENCH_DISK. A run with --quick, --client or --model only prints its rows.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback

from bench import machine, models, report
from bench.arena import CLIENTS, Arena
from bench.paths import OUT, ROOT, SCRATCH
from bench.suites import SUITES

# Nothing in these namespaces has a route out, which Ray would try, and nothing in them outlives the run.
_ISOLATE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
_LINE = "  {:44} {:14} {:>18} | {:16} {:>18} {:>7} {:7} {}"
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # A peer's server warns when its caller exits.
    "PYTHONDONTWRITEBYTECODE": "",  # The time of an import must not be that of compiling.
}


def parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:12}{suite.__doc__}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names = [model.name for model in vars(models).values() if isinstance(model, models.Model)]
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="all by default")
    parser.add_argument("--quick", action="store_true", help="check that it works, on sizes too small to mean anything")
    parser.add_argument("--client", action="append", default=[], choices=CLIENTS, help="leave out the other clients")
    parser.add_argument("--model", action="append", default=[], choices=names, help="leave out the other models")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in sorted(set(options.suites) - SUITES.keys()):
        parser.error(f"there is no suite {name!r}; choose among {', '.join(SUITES)}")
    return options


def run(options: argparse.Namespace) -> int:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # For all contestants. A host's BBR would spend a tenth of a loopback transfer on pacing it.
    route = ["local", "127.0.0.1", "dev", "lo", "table", "local", "congctl", "reno"]
    subprocess.run(["ip", "route", "replace", *route], check=True)
    if machine.file_system() in ("tmpfs", "ramfs"):
        raise SystemExit(f"{SCRATCH} is in memory, where a sync costs nothing; set OPTSTATE_BENCH_DISK to a disk")
    arena = Arena(options.quick, options.client, options.model)
    is_partial = options.quick or options.client or options.model
    failed = []
    for name in options.suites or SUITES:
        print(f"{name}: {SUITES[name].__doc__}", flush=True)
        page = report.page_of(name)
        start, rows = time.monotonic(), []
        try:
            for row in SUITES[name](arena):
                rows.append(row)
                print(_LINE.format(*report.cells(row)), flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        if not is_partial:
            report.publish(name, rows, machine.describe())
        print(f"  {time.monotonic() - start:.0f} s" + ("" if is_partial else f"; wrote {page}"), flush=True)
    if failed:
        raise SystemExit(f"These suites failed, so their tables are as they were: {', '.join(failed)}")
    return 0


def main() -> int:
    options = parse()
    # The first process of a PID namespace would ignore the signal, and the outer one must clean up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    if options.isolated:
        return run(options)
    build = ["go", "build", "-o", f"{OUT}/", "./cmd/optstate", "./bench/driver"]
    subprocess.run(build, cwd=ROOT, env=os.environ | {"CGO_ENABLED": "0"}, check=True)
    shutil.rmtree(SCRATCH, ignore_errors=True)  # What a killed run left.
    SCRATCH.mkdir(parents=True)
    try:
        command = [*_ISOLATE, sys.executable, "-m", "bench", "--isolated", *sys.argv[1:]]
        return subprocess.run(command, cwd=ROOT, env=os.environ | _ENVIRONMENT).returncode
    finally:
        shutil.rmtree(SCRATCH, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
