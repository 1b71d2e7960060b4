"""The `hf` store: one commit of a model on the Hugging Face Hub, read through huggingface_hub's cache."""

import importlib
import logging
import os
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from urllib.parse import unquote

from shardkeep.backend import (
    Backend,
    BackendError,
    CheckpointError,
    CheckpointNotFoundError,
    ObjectInfo,
    ObjectNotFoundError,
    ObjectTooShortError,
    Store,
    StoreBackend,
    StoreContext,
    hookimpl,
)
from shardkeep_backends.listing import list_objects
from shardkeep_backends.safetensors_header import PREFIX
from shardkeep_backends.stores.filesystem import FileStore

logger = logging.getLogger("shardkeep")
T = TypeVar("T")

_LOCATION = re.compile(
    r"(?P<repo>[^/@]+(?:/[^/@]+)?)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOOK_EVERY = 0.2
_SETTINGS = ("cache_dir", "endpoint", "local_files_only", "token")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class HubStore(Store):
    def __init__(self, context: StoreContext) -> None:
        try:
            import huggingface_hub.constants
            import huggingface_hub.utils
        except ImportError as error:
            raise BackendError('hf:// needs huggingface_hub: pip install "shardkeep[hf]".') from error
        self.uri = f"hf://{context.location}"
        found = _LOCATION.fullmatch(context.location.strip("/"))
        if found is None or found["repo"].startswith(("datasets/", "spaces/", "buckets/")):
            raise CheckpointError(f"{self.uri} is not of the form hf://org/model[@revision][/path].")
        settings = context.options["storage_options"] or {}
        if unknown := sorted(set(settings) - set(_SETTINGS)):
            raise CheckpointError(
                f"storage_options for hf:// takes {', '.join(_SETTINGS)}, not {unknown[0]}."
            )
        self._context = context
        self._repo, self._path = found["repo"], found["path"] or ""
        self._token = settings.get("token")
        self._cache = os.path.expanduser(settings.get("cache_dir") or huggingface_hub.constants.HF_HUB_CACHE)
        self._offline = bool(settings.get("local_files_only")) or huggingface_hub.constants.HF_HUB_OFFLINE
        self._api = huggingface_hub.HfApi(settings.get("endpoint"), self._token, library_name="shardkeep")
        self._probe_timeout = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, context.timeout / 2)
        with self._translate_errors(""):
            huggingface_hub.utils.validate_repo_id(self._repo)  # type: ignore[attr-defined]
        self._folder = Path(self._cache, f"models--{self._repo.replace('/', '--')}")
        self._commit = self._resolve_commit(unquote(found["revision"] or "main"))
        # Put the commit in the URI. Ranks compare URIs, which catches a branch that moved between them.
        self.uri = f"hf://{self._repo}@{self._commit}/{self._path}".removesuffix("/")
        self._snapshot = FileStore(replace(context, location=str(self._folder / "snapshots" / self._commit)))
        self._sizes: dict[str, int] | None = None
        self._locks: dict[str, threading.Lock] = {}

    def put(self, key: str, *arguments: object, **keywords: object) -> NoReturn:
        raise BackendError(f"{self.uri} is read-only. Export to a folder, and upload that with `hf upload`.")

    def delete(self, keys: Sequence[str]) -> NoReturn:
        self.put("")

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        name = self._name(key)
        if self.local_path(key) is None:
            # Fetch a header by range request, so that inspecting or validating a model downloads no weights.
            if name.endswith(".safetensors") and offset <= PREFIX and len(buffers) == 1 and not self._offline:
                self._read_header(key, offset, buffers[0])
                return
            with self._locks.setdefault(name, threading.Lock()):
                self._download(key)
        self._snapshot.read_into(name, offset, buffers)

    def list(self, folder: str = "", *, recursive: bool = True) -> Iterable[ObjectInfo]:
        root = f"{self._path}/" if self._path else ""
        files = self._files().items()
        objects = (ObjectInfo(name[len(root) :], size, 0) for name, size in files if name.startswith(root))
        return list_objects(objects, folder, recursive)

    def stat(self, key: str) -> ObjectInfo | None:
        size = self._files().get(self._name(key))
        if size is None and self._offline and self._name(key).endswith(".safetensors"):
            raise self._not_cached(key)
        return None if size is None else ObjectInfo(key, size, 0)

    def local_path(self, key: str) -> str | None:
        path = self._snapshot.local_path(self._name(key))
        return path if os.path.isfile(path) else None

    def _resolve_commit(self, revision: str) -> str:
        """Resolve a revision to a commit hash, falling back to the cache if the Hub does not answer soon."""
        if _COMMIT.fullmatch(revision):
            return revision
        ref, cached = self._folder / "refs" / revision, ""
        with suppress(OSError, ValueError):
            cached = ref.read_text().strip()
        usable = bool(_COMMIT.fullmatch(cached))
        if self._offline:
            if not usable:
                raise self._not_cached("")
            return cached
        answer = _in_daemon_thread(lambda: self._api.repo_info(self._repo, revision=revision).sha or "")
        try:
            if not wait([answer], self._probe_timeout if usable else self._context.timeout).done:
                raise _Unreachable("The Hub does not answer.")
            with self._translate_errors(""):
                commit = answer.result()
            if not _COMMIT.fullmatch(commit):
                raise _Unreachable(f"The Hub's answer names no commit for {self.uri}.")
        except _Unreachable as error:
            if not usable:
                raise _Unreachable(f"{error} {self._not_cached('')}") from None
            self._offline = not answer.done()
            logger.warning("The Hub does not answer, so %s is the commit that is in the cache.", self.uri)
            return cached
        if commit != cached:
            # Downloads by commit leave no record of the branch for offline use. The cache may be read-only.
            with suppress(OSError):
                ref.parent.mkdir(parents=True, exist_ok=True)
                (draft := self._folder / f"{secrets.token_hex(8)}.ref").write_text(commit)
                draft.replace(ref)
        return commit

    def _name(self, key: str) -> str:
        return "/".join(filter(None, (self._path, key)))

    def _files(self) -> dict[str, int]:
        """Return the size of each file in the commit, or of each cached file if the Hub is unreachable."""
        from huggingface_hub.hf_api import RepoFile

        with self._locks.setdefault("/", threading.Lock()):
            if self._sizes is None and not self._offline:
                try:
                    with self._translate_errors(""):
                        # Probe with repo_info, which fails fast. list_repo_tree would retry for half a
                        # minute.
                        self._api.repo_info(self._repo, revision=self._commit, timeout=self._probe_timeout)
                        tree = self._api.list_repo_tree(self._repo, revision=self._commit, recursive=True)
                        self._sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
                except _Unreachable as error:
                    self._offline = True
                    logger.warning("%s Only the files that are in the cache are used.", error)
            if self._sizes is None:
                cached = {info.key: info.size for info in self._snapshot.list()}
                # With no cached weights, report the outage. Formats would otherwise report "no checkpoint",
                # which may be false.
                if not any(name.startswith(self._path) and _is_weights(name) for name in cached):
                    raise self._not_cached("")
                self._sizes = cached
            return self._sizes

    def _download(self, key: str) -> None:
        """Download a file into the cache, and report progress for as long as its partial file changes.

        huggingface_hub 0.x has no progress callback. Watching the file also covers the time that this rank
        waits for another process that is downloading it.
        """
        download = _in_daemon_thread(
            lambda: self._api.hf_hub_download(
                self._repo,
                self._name(key),
                revision=self._commit,
                cache_dir=self._cache,
                local_files_only=self._offline,
            )
        )
        seen = None
        while not wait([download], _LOOK_EVERY).done:
            # A partial file vanishes when it is complete.
            with suppress(FileNotFoundError):
                files = (file.stat() for file in self._folder.glob("blobs/*.incomplete"))
                before, seen = seen, {(status.st_size, status.st_mtime_ns) for status in files}
                if seen != before:
                    self._context.progress()
        with self._translate_errors(key):
            download.result()

    def _read_header(self, key: str, offset: int, into: memoryview) -> None:
        from huggingface_hub import constants, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if not into.nbytes:
            return
        url = hf_hub_url(self._repo, self._name(key), revision=self._commit, endpoint=self._api.endpoint)
        headers = build_hf_headers(token=self._token, library_name="shardkeep")
        headers |= {"Range": f"bytes={offset}-{offset + into.nbytes - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with (
            self._translate_errors(key),
            _stream(url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as (status, pieces),
        ):
            # A mirror may ignore the range, and send the file from its start.
            start = 0 if status == 206 else offset
            for piece in pieces:
                data += piece
                if len(data) >= start + into.nbytes:
                    into[:] = data[start : start + into.nbytes]
                    return
        raise ObjectTooShortError(f"{self.where(key)} ends before byte {offset + into.nbytes}.")

    def _not_cached(self, key: str) -> BackendError:
        return _Unreachable(
            f"The Hub is offline or cannot be reached, and {self.where(key)} is not in the cache "
            f"({self._cache}). Check the connection and HF_HUB_OFFLINE."
        )

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except CheckpointError:
            raise
        except errors.HFValidationError as error:
            raise CheckpointError(f"{self.uri} does not name a model: {error}") from None
        except errors.GatedRepoError as error:
            raise BackendError(
                f"{self._repo} is gated. Ask for access on its page, then {_LOG_IN}."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointNotFoundError(
                f"The Hub shows no model {self._repo}. Check the name. If it is private, {_LOG_IN}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointNotFoundError(
                f"{self.uri} names no branch, tag or commit of {self._repo}. In a name, write / as %2F."
            ) from error
        except errors.LocalEntryNotFoundError as error:
            raise self._not_cached(key) from error
        except errors.EntryNotFoundError as error:
            raise ObjectNotFoundError(f"{self.where(key)} does not exist.") from error
        except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
            status = getattr(getattr(error, "response", None), "status_code", None)
            # Leave out the HTTP error's text and any query string, which may contain a URL's signature.
            detail = getattr(error, "strerror", None) or re.sub(r"\?\S+", "", repr(error))
            why = f"the Hub answered {status}" if status else detail
            if status in (401, 403):
                raise BackendError(
                    f"Cannot read {self.where(key)}: {why}. To get access, {_LOG_IN}."
                ) from None
            raise _Unreachable(f"Cannot read {self.where(key)}: {why}.") from None


class _Unreachable(BackendError):
    """The Hub could not be reached, so it is unknown whether the model or file exists."""


def _in_daemon_thread(request: Callable[[], T]) -> Future[T]:
    """Start a request that can be abandoned. huggingface_hub may wait forever if packets are dropped."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(request())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="shardkeep-hub", daemon=True).start()
    return answer


@contextmanager
def _stream(url: str, **keywords: Any) -> Iterator[tuple[int, Iterator[bytes]]]:
    """GET `url` with retries, and yield the status and the body's pieces."""
    utils: Any = importlib.import_module("huggingface_hub.utils")
    # huggingface_hub uses httpx from 1.0 on, and requests before.
    httpx = hasattr(utils, "http_stream_backoff")
    get = utils.http_stream_backoff if httpx else partial(utils.http_backoff, stream=True)
    with get("GET", url, **keywords) as reply:
        utils.hf_raise_for_status(reply)
        yield reply.status_code, reply.iter_bytes() if httpx else reply.iter_content(1 << 16)


def _is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".pt", ".pth"))


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [StoreBackend(["hf"], HubStore, read_only=True)]
