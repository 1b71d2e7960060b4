"""A third party's fsspec protocol, `dict://`, with the habits of an object store's client.

It has no rename, caches its listings, and publishes a file whenever that is closed.
"""

import threading
import time

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


class DictFileSystem(AbstractFileSystem):
    protocol = "dict"
    objects = {}  # noqa: RUF012
    lock = threading.Lock()

    def ls(self, path, detail=True, **kwargs):
        if path not in self.dircache:
            found = {}
            for name in list(self.objects):
                if name.startswith(f"{path}/"):
                    child, slash, _ = name[len(path) + 1 :].partition("/")
                    folder = {"name": f"{path}/{child}", "type": "directory", "size": 0}
                    found[child] = folder if slash else self.info(name)
            self.dircache[path] = list(found.values())
        return self.dircache[path]

    def info(self, path, **kwargs):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": len(self.objects[path]), "mtime": time.time()}

    def rm_file(self, path):
        if self.objects.pop(path, None) is None:
            raise FileNotFoundError(path)

    def pipe_file(self, path, value, mode="overwrite", **kwargs):
        with self.lock:
            if mode == "create" and path in self.objects:
                raise FileExistsError(path)
            self.objects[path] = value

    def _open(self, path, mode="rb", **kwargs):
        return DictFile(self, path, mode, **kwargs)


class DictFile(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final and self.autocommit:
            self.commit()

    def commit(self):
        self.fs.objects[self.path] = b"".join(self.parts)

    def _fetch_range(self, start, end):
        return self.fs.objects[self.path][start:end]
