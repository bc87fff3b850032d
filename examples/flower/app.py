"""A Flower app: softmax regression on digits, of which each node sees mostly a few kinds."""

from functools import cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from numpy.typing import NDArray

import optstate
from optstate.flower import FedAdam

server = ServerApp()
client = ClientApp()


@cache
def split(path: str, nodes: int) -> tuple[list[NDArray[Any]], NDArray[Any]]:
    """Returns each node's rows, and those that are held out. The last column is the label."""
    rows = np.loadtxt(path, int, delimiter=",")
    training, random = np.delete(rows, np.s_[::5], axis=0), np.random.default_rng(0)
    shares = random.dirichlet([0.3] * nodes, size=10)
    owners = np.array([random.choice(nodes, p=shares[label]) for label in training[:, -1]])
    return [training[owners == node] for node in range(nodes)], rows[::5]


def features(rows: NDArray[Any]) -> NDArray[np.float32]:
    return np.column_stack([rows[:, :-1] / 16, np.ones(len(rows))]).astype(np.float32)


@client.train()
def train(message: Message, context: Context) -> Message:
    shards, _ = split(str(context.run_config["data"]), int(context.node_config["num-partitions"]))
    rows = shards[int(context.node_config["partition-id"])]
    inputs, targets = features(rows), np.eye(10, dtype=np.float32)[rows[:, -1]]
    weights = message.content.array_records["arrays"]["weights"].numpy()
    for _step in range(5):
        odds = np.exp(inputs @ weights)
        predicted = odds / odds.sum(axis=1, keepdims=True)
        weights -= 0.5 * inputs.T @ (predicted - targets) / len(rows)
    metrics = MetricRecord({"num-examples": len(rows), "loss": float(-np.log(predicted[targets == 1]).mean())})
    return Message(
        RecordDict({"arrays": ArrayRecord({"weights": Array(weights)}), "metrics": metrics}), reply_to=message
    )


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    _, held_out = split(str(config["data"]), 1)

    def evaluate(round: int, arrays: ArrayRecord) -> MetricRecord:
        guesses = (features(held_out) @ arrays["weights"].numpy()).argmax(axis=1)
        accuracy = float((guesses == held_out[:, -1]).mean())
        print(f"round {round}: accuracy {accuracy:.1%}", flush=True)
        return MetricRecord({"accuracy": accuracy})

    with optstate.connect(str(config["optstate"])) as store:
        strategy = FedAdam(client=store, session=str(config["session"]), resume=True, eta=0.1, fraction_evaluate=0)
        initial = ArrayRecord({"weights": Array(np.zeros((65, 10), np.float32))})
        strategy.start(grid, initial, num_rounds=int(config["rounds"]), evaluate_fn=evaluate)
