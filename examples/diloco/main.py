"""Trains with three DiLoCo worker processes twice: undisturbed, and with a worker and the server killed."""

import multiprocessing
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import worker

import optstate

FATAL_ROUND = 8


class Cluster:
    """A server and workers on this machine."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.address = directory, "127.0.0.1:0"
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["optstate.torch", "torch._dynamo"])  # Loaded once for all workers.
        self.start_server()

    def start_server(self) -> None:
        command = [Path(sysconfig.get_path("scripts"), "optstate"), "serve", "--listen", self.address]
        command += ["--data", self.directory / "data", "--parent", str(os.getpid())]
        self.server = subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        assert self.server.stdout
        self.address = self.server.stdout.readline().split()[-1]

    def kill_server(self) -> None:
        self.server.kill()
        self.server.wait()

    def start_worker(self, session: str, index: int, die_in_round: int | None = None) -> BaseProcess:
        arguments = (self.address, session, index, die_in_round)
        process = self.processes.Process(target=worker.train, args=arguments, daemon=True)
        process.start()
        return process


def steady(cluster: Cluster) -> list[BaseProcess]:
    return [cluster.start_worker("steady", index) for index in range(worker.WORKERS)]


def killed(cluster: Cluster, client: optstate.Client) -> list[BaseProcess]:
    survivors = [cluster.start_worker("killed", index) for index in range(1, worker.WORKERS)]
    cluster.start_worker("killed", 0, FATAL_ROUND).join()
    while not (round := client.info("killed").round) or len(round.contributed) < len(survivors):
        time.sleep(0.01)
    print(f"round {round.step + 1}: worker {round.missing[0]} got kill -9, and {' and '.join(round.contributed)} wait")
    cluster.kill_server()
    print(f"round {round.step + 1}: the server got kill -9, with their contributions in its memory")
    cluster.start_server()
    print(f"round {round.step + 1}: a new server and a new worker 0 start")
    return [*survivors, cluster.start_worker("killed", 0)]


def report(client: optstate.Client, name: str, workers: list[BaseProcess]) -> str:
    """Waits for a run to end, prints its accuracy, and returns its digest."""
    for process in workers:
        process.join()
    session, model, rows = client.open(name), worker.network().eval(), worker.load_digits()[1]
    model.load_state_dict(
        {key: torch.tensor(array) for key, array in {**session.parameters, **session.buffers}.items()}
    )
    accuracy = (model(rows[:, :-1] / 16).argmax(1) == rows[:, -1]).float().mean()
    print(f"{name}: {session.step_count} rounds, accuracy {accuracy:.1%}, digest {session.digest()[:16]}")
    return session.digest()


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        cluster = Cluster(Path(directory))
        try:
            with optstate.connect(cluster.address) as client:
                if report(client, "steady", steady(cluster)) != report(client, "killed", killed(cluster, client)):
                    sys.exit("The runs differ.")
        finally:
            cluster.kill_server()
    print("Both runs end with the same bits.")


if __name__ == "__main__":
    main()
