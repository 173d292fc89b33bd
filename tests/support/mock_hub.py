"""A hub on loopback that serves folders as commits, and fails on demand."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.faults = {}  # by file, or "*": a status, or "drop" to close the connection
        self.mirror = False  # Its 404 is plain, without the hub's own headers.
        self.requests = []  # of (revision, file)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, repository, folder, ref="main"):
        commit = hashlib.sha1(f"{repository}{len(self.commits)}".encode()).hexdigest()
        self.commits[repository, commit], self.refs[repository, ref] = folder, commit
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, (repository, _, rest) = self.server, self.path[1:].partition("/resolve/")
        revision, _, file = map(unquote, rest.partition("/"))
        hub.requests.append((revision, file))
        commit = hub.refs.get((repository, revision), revision)
        if (fault := hub.faults.get(file, hub.faults.get("*"))) == "drop":
            return
        if fault:
            return self._respond(fault, {})
        if (folder := hub.commits.get((repository, commit))) is None:
            return self._respond(404, {"X-Error-Code": "RevisionNotFound"})
        if not (folder / file).is_file():
            return self._respond(404, {} if hub.mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = (folder / file).read_bytes()
        if wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self._respond(206, {}, body[first : last + 1])
        self._respond(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body)

    do_HEAD = do_GET

    def _respond(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
