"""Runs one test server on 127.0.0.1: `python emulators.py s3|gcs|ftp PORT FOLDER`.

Each emulator is wrapped where it falls short of the service in a way that a test depends on.
"""

import io
import logging
import sys
import threading
from functools import partial
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

HOST = "127.0.0.1"
GCS_PAGE = 1000


def serve_s3(port, folder):
    """Moto, with conditional writes made atomic. Serves TLS if the folder holds a certificate."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    moto, lock = create_backend_app("s3"), threading.Lock()

    def app(environ, start_response):
        if "HTTP_IF_NONE_MATCH" not in environ:
            return moto(environ, start_response)
        with lock:
            return list(moto(environ, start_response))

    pem = Path(folder, "server.pem")
    tls = (str(pem), str(pem)) if pem.exists() else None
    make_server(HOST, port, app, threaded=True, ssl_context=tls).serve_forever()


def serve_gcs(port, folder):
    """gcp-storage-emulator, plus `ifGenerationMatch=0`, pages and cancellation as Google documents them.

    `GET /uploads` lists the names of the unfinished uploads.
    """
    import json

    from gcp_storage_emulator import server
    from gcp_storage_emulator.storage import Storage

    storage, lock = Storage(use_memory_fs=True), threading.Lock()
    # It would serialise all its metadata after every write, for a restart that never comes.
    storage._write_config_to_file = lambda: None

    class Handler(server.RequestHandler):
        def serve(self):
            length = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(length)
            if len(body) == length:
                self.rfile = io.BytesIO(body)
                with lock:
                    self.route()

        do_GET = do_POST = do_PUT = do_DELETE = serve

        def route(self):
            url = urlsplit(self.path)
            query = {name: values[0] for name, values in parse_qs(url.query).items()}
            bucket = url.path.removesuffix("/o").rpartition("/")[2]
            if url.path == "/uploads":
                self.reply(200, [upload["name"] for upload in storage.resumable.values()])
            elif self.command == "DELETE" and "upload_id" in query:
                self.reply(499 if storage.resumable.pop(query["upload_id"], None) else 404, {})
            elif query.get("ifGenerationMatch") == "0" and query["name"] in storage.objects.get(bucket, {}):
                self.reply(412, {"error": {"code": 412, "message": HTTPStatus(412).phrase}})
            elif self.command == "GET" and url.path.endswith(f"/b/{bucket}/o") and bucket in storage.buckets:
                items, folders = storage.get_file_list(bucket, query.get("prefix"), query.get("delimiter"))
                start = int(query.get("pageToken", 0))
                end = start + GCS_PAGE
                more = {"nextPageToken": str(end)} if end < max(len(items), len(folders)) else {}
                page = {"kind": "storage#objects", "items": items[start:end], "prefixes": folders[start:end]}
                self.reply(200, page | more)
            else:
                server.Router(self).handle(self.command)

        def reply(self, status, value):
            body = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((HOST, port), partial(Handler, storage)).serve_forever()


def serve_ftp(port, folder):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    FTPHandler.authorizer = DummyAuthorizer()
    FTPHandler.authorizer.add_user("tester", "ftp-password", folder, perm="elradfmwMT")
    FTPHandler.auth_failed_timeout = 0.01
    FTPServer((HOST, port), FTPHandler).serve_forever()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    {"s3": serve_s3, "gcs": serve_gcs, "ftp": serve_ftp}[sys.argv[1]](int(sys.argv[2]), sys.argv[3])
