"""Runs a ServerApp and its ClientApps in one process, where Flower's own simulation would start Ray."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, NoReturn

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.task_identity import TaskIdentity


class LocalGrid(Grid):
    """Hands each message straight to the ClientApp, with the context of the node that it is for."""

    def __init__(self, app: ClientApp, nodes: int, run_config: dict[str, Any]) -> None:
        # Flower's runtime sets these, and a Message cannot be made without them.
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self._app = app
        self._contexts = {
            100 + index: Context(
                1, 100 + index, {"partition-id": index, "num-partitions": nodes}, RecordDict(), run_config
            )
            for index in range(nodes)
        }

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return [self._app(deepcopy(message), self._contexts[message.metadata.dst_node_id]) for message in messages]

    def _unused(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("strategies need only get_node_ids and send_and_receive")

    create_message = push_messages = pull_messages = set_run = _unused
    run = property(_unused)


def run_apps(server: ServerApp, client: ClientApp, nodes: int, run_config: dict[str, Any]) -> None:
    server(LocalGrid(client, nodes, run_config), Context(1, 1, {}, RecordDict(), run_config))
