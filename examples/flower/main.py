"""Runs the Flower app twice: undisturbed, and with its ServerApp killed partway and started again."""

import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0")
os.environ.setdefault("FLWR_LOG_LEVEL", "ERROR")

import multiprocessing
import signal
import sys
import tempfile
from pathlib import Path

import app
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from grid import run_apps

import optstate

DATA = str(Path(__file__).resolve().parent.parent / "digits/digits.csv.gz")
NODES, ROUNDS, FATAL_ROUND = 8, 12, 6


def run(address: str, session: str, die_in_round: int | None) -> None:
    nodes = ClientApp()

    @nodes.train()
    def train(message: Message, context: Context) -> Message:
        if message.content["config"]["server-round"] == die_in_round:
            os.kill(os.getpid(), signal.SIGKILL)
        return app.client(message, context)

    run_apps(app.server, nodes, NODES, {"optstate": address, "session": session, "rounds": ROUNDS, "data": DATA})


def launch(title: str, client: optstate.Client, session: str, die_in_round: int | None = None) -> None:
    print(f"\n{title}", flush=True)
    process = multiprocessing.get_context("spawn").Process(target=run, args=(client.address, session, die_in_round))
    process.start()
    process.join()
    if process.exitcode != (-signal.SIGKILL if die_in_round else 0):
        sys.exit(f"The ServerApp ended with status {process.exitcode}.")


def main() -> None:
    print("Rows on each node:", *(len(rows) for rows in app.split(DATA, NODES)[0]))
    with tempfile.TemporaryDirectory() as directory, optstate.local(directory) as client:
        launch("An undisturbed run", client, "steady")
        launch(f"A run whose ServerApp gets kill -9 in round {FATAL_ROUND}", client, "killed", FATAL_ROUND)
        launch("The same ServerApp, started again", client, "killed")
        if client.open("steady").digest() != client.open("killed").digest():
            sys.exit("The runs differ.")
    print("\nBoth runs end with the same bits, in the weights and in both moments.")


if __name__ == "__main__":
    main()
