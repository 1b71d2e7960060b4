"""Where a trial saves: a folder or a prefix of a bucket, looked at by another path than the product's."""

import itertools
import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from support.servers import Server

_numbers = itertools.count()


@dataclass(frozen=True)
class Place:
    uri: str
    server: Server | None = None

    @classmethod
    def at(cls, folder):
        return cls(f"file://{folder}")

    def fresh(self):
        """An empty place within this one. Only the test's own process makes them."""
        return self / f"{next(_numbers)}"

    def __truediv__(self, name):
        return replace(self, uri=f"{self.uri}/{name}")

    @property
    def kind(self):
        return "s3" if self.server else "disk"

    @property
    def folder(self):
        return Path(self.uri.removeprefix("file://"))

    @property
    def options(self):
        return self.server.options if self.server else {}

    def names(self):
        """Every file, with the ids of saves masked, so that two runs can be compared."""
        if self.server:
            prefix = self.uri.partition(f"{self.server.bucket}/")[2] + "/"
            reply = self.server.filesystem().call_s3(
                "list_objects_v2", Bucket=self.server.bucket, Prefix=prefix
            )
            found = [item["Key"].removeprefix(prefix) for item in reply.get("Contents", ())]
        else:
            found = [str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file()]
        # A root gains a claim with each writer, so their number differs between runs.
        return sorted(re.sub(r"[0-9a-f]{32}", "ID", name) for name in found if ".shardkeep/" not in name)

    def uploads(self):
        return self.server.unfinished_uploads(f"{self.uri}/") if self.server else []

    def age(self):
        """Let two days pass, where times can be set."""
        for path in () if self.server else self.folder.rglob("*"):
            os.utime(path, (0, time.time() - 2 * 24 * 3600))
