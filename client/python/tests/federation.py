"""A real ServerApp and ClientApps, on the Flower example's in-process grid."""

import os
import runpy
from pathlib import Path

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", RAY_USAGE_STATS_ENABLED="0")

import numpy as np
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

EXAMPLES = Path(__file__).parents[3] / "examples"
_grid = runpy.run_path(EXAMPLES / "flower/grid.py")


class Crash(Exception):
    pass


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in arrays.items()})


def arrays_of(record):
    return {name: array.numpy() for name, array in record.items()}


def nodes(train, evaluate=lambda round: None):
    """`train(round, node, arrays)` returns arrays and a weight, or None for a node that fails."""
    app = ClientApp()

    @app.train()
    def on_train(message, context):
        round, node = message.content["config"]["server-round"], context.node_config["partition-id"]
        if not (outcome := train(round, node, arrays_of(message.content["arrays"]))):
            return Message(Error(0, "away"), reply_to=message)
        metrics = MetricRecord({"num-examples": outcome[1], "loss": 1 / (round + node), "counts": [round, node]})
        arrays = outcome[0] if isinstance(outcome[0], ArrayRecord) else record(outcome[0])
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def on_evaluate(message, context):
        evaluate(round := message.content["config"]["server-round"])
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1, "score": round})}), reply_to=message)

    return app


def serve(main, app, count=4):
    """Runs `main(grid)` as a ServerApp, and returns its result."""
    server, results = ServerApp(), []

    @server.main()
    def run(grid, context):
        results.append(main(grid))

    _grid["run_apps"](server, app, count, {})
    return results[0]


def run(strategy, app, initial, rounds, **options):
    return serve(lambda grid: strategy.start(grid, record(initial), rounds, **options), app)
