"""Takes two steps for each line of input, and then prints the session's digest and node."""

import sys

import numpy as np

import optstate

with optstate.connect(sys.argv[1]) as client:
    # A step of this size overfills the connection to a node that has stopped reading.
    start = {"w": np.linspace(-1, 1, 8_000_000, dtype=np.float32)}
    session = client.create("run", start, rule="nesterov", lr=0.1, momentum=0.9)
    for line in sys.stdin:
        for _ in range(2):
            session.step({"w": session.probe["w"] + np.float32(session.step_count)})
        session.fork(line.strip()).close()
        print(client.open(line.strip()).digest(), client.sessions("run")[0].node, flush=True)
