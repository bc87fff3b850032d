"""Writes values.json: contributions, and what Flower and NumPy make of them."""

import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, FedMedian, FedTrimmedAvg
from flwr.supercore.differential_privacy import clip_inputs_inplace
from flwr.supercore.task_identity import TaskIdentity

TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = 1, 1, 1


def by_flower(strategy: FedAvg, values: np.ndarray, weights: list[int]) -> list[float]:
    replies = []
    for node, (row, weight) in enumerate(zip(values, weights, strict=True)):
        content = RecordDict({"arrays": ArrayRecord([row]), "metrics": MetricRecord({"num-examples": weight})})
        replies.append(Message(content, reply_to=Message(RecordDict(), node + 2, "train")))
    arrays, _ = strategy.aggregate_train(1, replies)
    assert arrays is not None
    return list(arrays.to_numpy_ndarrays()[0].tolist())


rng = np.random.default_rng(0)
cases = []
for workers in (1, 2, 3, 4, 5, 7, 10, 13):
    for clip in (0.0, 2.0):
        sent = (rng.standard_normal((workers, 5)) * rng.choice([0.5, 1, 30], (workers, 1))).round(3)
        weights = rng.integers(1, 100, workers).tolist()
        values = sent.copy()
        for row in values if clip else ():
            clip_inputs_inplace([row], clip)
        median = by_flower(FedMedian(), values, weights)
        np.testing.assert_allclose(median, np.median(values, axis=0))
        results = {
            "mean": by_flower(FedAvg(), values, weights),
            "median": median,
            "trimmed": by_flower(FedTrimmedAvg(), values, weights),
            "trimmed 0.4": by_flower(FedTrimmedAvg(beta=0.4), values, weights),
        }
        np.testing.assert_allclose(results["mean"], np.average(values, axis=0, weights=weights))
        cases.append({"values": sent.tolist(), "weights": weights, "clip": clip, "results": results})
Path(__file__).with_name("values.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")
