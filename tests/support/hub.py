"""As much of the Hugging Face Hub as reading a model needs, on 127.0.0.1."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.gated = set()
        self.downloads = []
        """The files that were sent whole."""
        self.honours_ranges = True
        self.pause = 0
        """Seconds to wait before each 10 MiB of a large body. huggingface_hub writes that much at a time."""

    def publish(self, repo, folder, revision="main"):
        """Serve the folder's files as a new commit, and return its hash."""
        files = {str(p.relative_to(folder)): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.revisions.setdefault(repo, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?", path)
        if not (route := api or re.fullmatch(r"/(.+?)/(resolve)/([^/]+)/(.+)", path)):
            return self.reply(404)
        repo, kind, revision, *name = route.groups()
        if repo not in self.server.revisions:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if (found := self.server.revisions[repo].get(unquote(revision or "main"))) is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if kind == "tree":
            tree = [{"type": "file", "path": n, "size": len(data), "oid": "0"} for n, data in files.items()]
            return self.reply(200, json.dumps(tree).encode())
        if api:
            return self.reply(200, json.dumps({"id": repo, "sha": commit}).encode())
        if repo in self.server.gated and self.headers["Authorization"] != "Bearer hf_granted":
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        data = files[unquote(name[0])]
        if self.headers["Range"] and self.server.honours_ranges:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            return self.reply(206, data[first : last + 1])
        if self.command == "GET":
            self.server.downloads.append(name[0])
        return self.reply(
            200, data, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        )

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            for start in range(0, len(body), 10 << 20):
                time.sleep(self.server.pause * (len(body) > 10 << 20))
                self.wfile.write(body[start : start + (10 << 20)])

    def log_message(self, *arguments):
        pass


@contextmanager
def run_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
