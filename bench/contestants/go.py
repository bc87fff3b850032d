"""The contestants that are written in Go, under bench/driver."""

import base64
import json
import subprocess

import numpy as np

from bench.paths import DRIVER
from bench.processes import Route, started
from bench.timing import Outcome
from bench.workload import Job, patterns


def _encode(job: Job, address: str) -> bytes:
    request = vars(job) | {
        "address": address,
        "shapes": job.model.shapes,
        "model": job.model.name,
        "hyperparameters": job.hyperparameters,
        "patterns": [base64.b64encode(row.tobytes()).decode() for row in patterns(job.model)],
    }
    return json.dumps(request).encode()


def drive(job: Job, address: str = "", mode: str = "client") -> Outcome:
    output = subprocess.run([DRIVER, mode], input=_encode(job, address), stdout=subprocess.PIPE, check=True)
    reply = json.loads(output.stdout)
    return Outcome(reply["Seconds"], reply["Elapsed"], np.frombuffer(base64.b64decode(reply["Parameters"]), np.float32))


def raw_tcp(job: Job, route: Route) -> Outcome:
    """Has the gradient echoed while it is being sent. No optimizer can be faster over this route."""
    with started(route.command(DRIVER, "echo", f"{route.host}:0")) as (_, address):
        return drive(job, address, "raw")
