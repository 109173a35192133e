"""An OTLP collector on loopback, which keeps the spans that it is sent."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, port):
        self.url = f"grpc://127.0.0.1:{port}"
        self._spans = []

    def Export(self, request, context):
        for resource in request.resource_spans:
            self._spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def spans(self, name, trace_id):
        return [s for s in self._spans if s.name == name and s.trace_id.hex() == trace_id]


@contextlib.contextmanager
def collecting():
    server = grpc.server(ThreadPoolExecutor(1))
    collector = Collector(server.add_insecure_port("127.0.0.1:0"))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    server.start()
    try:
        yield collector
    finally:
        server.stop(None)
