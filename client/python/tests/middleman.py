"""A gRPC server that passes calls on to a real one, and loses, refuses or extends those that a test chooses."""

from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2

from optstate.v1 import service_pb2, step_pb2

CODES = {
    "BUSY": grpc.StatusCode.UNAVAILABLE,
    "DAMAGED": grpc.StatusCode.DATA_LOSS,
    "DISK_FULL": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "DISPLACED": grpc.StatusCode.ABORTED,
    "FORBIDDEN": grpc.StatusCode.PERMISSION_DENIED,
    "INTERRUPTED": grpc.StatusCode.UNAVAILABLE,
    "LIMIT": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "REVOKED": grpc.StatusCode.UNAUTHENTICATED,
    "UNAUTHENTICATED": grpc.StatusCode.UNAUTHENTICATED,
}
# Fields 1000 to 1003, one of each wire type. Their values would be the keys of chunks and data if they were misread.
UNKNOWN_FIELDS = (
    b"\xc0\x3e\x8a\x22" + b"\xc9\x3e" + b"\x0a\x22" * 4 + b"\xd2\x3e\x02\x22\x01" + b"\xdd\x3e\x22\x02\x2a\xff"
)
REPLIES = {
    "Step": step_pb2.StepResponse,
    "DownloadState": service_pb2.DownloadStateResponse,
    "Export": service_pb2.ExportResponse,
}


class Middleman(grpc.GenericRpcHandler):
    def __init__(self, server):
        self.faults = defaultdict(deque)
        self.newer = False
        self._behind = server
        self._server = grpc.server(ThreadPoolExecutor(32), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._server.stop(None)

    def service(self, details):
        return grpc.stream_stream_rpc_method_handler(lambda requests, call: self._serve(details.method, requests, call))

    def _serve(self, path, requests, call):
        method = path.rpartition("/")[2]
        for request in whole_steps(requests) if method == "Step" else [list(requests)]:
            fault = self.faults[method].popleft() if self.faults[method] else "pass"
            if fault in CODES:
                refuse(call, fault)
            if fault == "kill":
                self._behind.kill()
            if fault != "lose_request":
                replies = self._forward(path, request, call)
            if fault != "pass":
                call.abort(grpc.StatusCode.UNAVAILABLE, "the connection broke")
            for reply in replies:
                yield extended(REPLIES[method].FromString(reply)) if self.newer and method in REPLIES else reply

    def _forward(self, path, request, call):
        with grpc.insecure_channel(self._behind.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            try:
                return list(channel.stream_stream(path)(iter(request)))
            except grpc.RpcError as error:
                call.set_trailing_metadata(error.trailing_metadata())
                call.abort(error.code(), error.details())


def whole_steps(requests):
    step = []
    for request in requests:
        step.append(request)
        if not step_pb2.StepRequest.FromString(request).more:
            yield step
            step = []


def refuse(call, reason):
    detail = Any()
    detail.Pack(error_details_pb2.ErrorInfo(domain="optstate", reason=reason))
    status = status_pb2.Status(code=CODES[reason].value[0], message=reason, details=[detail])
    call.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    call.abort(CODES[reason], reason)


def extended(message):
    """Encodes a message with unknown fields in it and in every message that it holds."""

    def extend(part):
        for field, value in part.ListFields():
            if field.message_type and not field.message_type.GetOptions().map_entry:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    extend(inner)
        part.MergeFromString(UNKNOWN_FIELDS)

    extend(message)
    return UNKNOWN_FIELDS + message.SerializeToString()
