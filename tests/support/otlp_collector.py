"""An OTLP/HTTP collector on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        self.server.paths.add(self.path)
        for batch in export.resource_spans:
            self.server.services.add(attributes(batch.resource)["service.name"])
            self.server.spans += [span for scope in batch.scope_spans for span in scope.spans]
        self.server.answering.wait()
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.paths, self.services = [], set(), set()
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def of(self, trace_id):
        return [span for span in self.spans if span.trace_id.hex() == trace_id]
