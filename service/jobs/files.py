"""Where files are kept: each run's in the object store, and temporary ones in a scratch folder."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, S3Store, from_url

from jax2tflite.execution.settings import PREFIX, Misconfigured
from jax2tflite.service.jobs.database import STORE_VERSION
from jax2tflite.service.jobs.disk import private_folder
from jax2tflite.service.settings import Settings

_ROOT = f"v{STORE_VERSION}/runs"
_CHUNK_BYTES = 8 << 20
# S3 takes 10,000 parts, so this allows 160 GB, and with four at a time bounds an upload's memory.
_PART_BYTES, _PARTS_AT_ONCE = 16 << 20, 4
# How long S3 has to answer a request that moves no file, and one that moves a part or lists the whole store.
_SHORT_WAIT, _LONG_WAIT = timedelta(seconds=10), timedelta(minutes=5)

INPUTS = "inputs"
OWNER = "database-id"


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Raise the store's errors as OSError, so that callers handle them as they do disk errors."""
    try:
        yield
    except BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from error


def _open_store(settings: Settings, wait: timedelta) -> ObjectStore:
    if not settings.storage_url:
        return LocalStore(private_folder(settings.data_dir.absolute() / "files"))
    try:
        store = from_url(
            settings.storage_url,
            # Plain HTTP is still used only for an http:// endpoint.
            client_options={"timeout": wait, "allow_http": True},
            retry_config={"max_retries": 3, "retry_timeout": wait},
        )
    except (BaseError, ValueError):
        raise Misconfigured(f"{PREFIX}STORAGE_URL must look like s3://bucket/prefix.") from None
    if isinstance(store, LocalStore):
        private_folder(Path(store.prefix or "/", _ROOT))
    return store


class Files:
    """The file store. Writes are atomic."""

    def __init__(self, settings: Settings, before_use: Callable[[], None] = lambda: None) -> None:
        """`before_use` raises OSError if the runs' files in this store must not be touched."""
        self._store, self._quick_store = _open_store(settings, _LONG_WAIT), _open_store(settings, _SHORT_WAIT)
        self._before_use = before_use

    def owner(self) -> str | None:
        """The id of the database that the store is bound to."""
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            return bytes(self._quick_store.get(OWNER).bytes()).decode("utf-8-sig", "replace").strip()
        return None

    def set_owner(self, database_id: str) -> str:
        """Bind the store to a database, unless another was quicker. Returns the owner."""
        with contextlib.suppress(BaseError):  # Not every store has conditional writes.
            self._store.put(OWNER, database_id.encode(), mode="create")
        if not (owner := self.owner()):
            with _as_os_error():
                self._store.put(OWNER, database_id.encode())
        self._sync_path(Path(OWNER))
        return owner or database_id

    def put(self, run: str, name: str, source: Path) -> None:
        """Once this returns, the file survives a power failure. `source` must not change afterwards."""
        self._before_use()
        path = Path(_ROOT, run, name)
        if not self._link(source, path):
            with _as_os_error():
                self._store.put(str(path), source, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
        self._sync_path(path)

    def _link(self, source: Path, path: Path) -> bool:
        """Store a file without a copy, which needs a folder store on the source's file system."""
        if isinstance(self._store, LocalStore):
            with contextlib.suppress(OSError):
                (target := Path(self._store.prefix or "", path)).parent.mkdir(parents=True, exist_ok=True)
                target.hardlink_to(source)
                return True
        return False

    def _sync_path(self, path: Path) -> None:
        if isinstance(self._store, LocalStore):
            root = Path(self._store.prefix or "")
            for entry in (path, *path.parents, Path("..")):  # Any of the folders may be new too.
                _sync(root / entry)

    def size(self, run: str, name: str) -> int:
        self._before_use()
        with _as_os_error():
            return self._quick_store.head(f"{_ROOT}/{run}/{name}")["size"]

    def read(self, run: str, name: str) -> Iterator[memoryview]:
        """Raises at once, and not on the first chunk, if the file is unavailable."""
        path, size = f"{_ROOT}/{run}/{name}", self.size(run, name)

        # By ranges, since obstore streams a local file in pieces so small that they cost more than the copy.
        def chunks() -> Iterator[memoryview]:
            with _as_os_error():
                for start in range(0, size, _CHUNK_BYTES):
                    yield memoryview(self._store.get_range(path, start=start, end=min(start + _CHUNK_BYTES, size)))

        return chunks()

    def fetch(self, run: str, name: str, target: Path) -> None:
        """A copy and never a link, since the job's process may write to it."""
        target.parent.mkdir(exist_ok=True)
        if isinstance(self._store, LocalStore):
            self._before_use()
            shutil.copyfile(Path(self._store.prefix or "", _ROOT, run, name), target)
            return
        with target.open("wb") as file:
            file.writelines(self.read(run, name))

    def delete(self, run: str, under: str = "") -> None:
        self._before_use()
        prefix = f"{_ROOT}/{run}/{under}".rstrip("/")
        if isinstance(self._store, LocalStore):
            # The store's own listing hides the half-written files of a process that was killed.
            shutil.rmtree(Path(self._store.prefix or "", prefix), ignore_errors=True)
            return
        with _as_os_error():
            self._quick_store.delete([file["path"] for file in self._quick_store.list(prefix).collect()])

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        """Abort the unfinished S3 uploads of the runs whose ids `is_abandoned` accepts."""
        if isinstance(self._store, S3Store):
            from jax2tflite.service.jobs import multipart  # botocore is slow to load

            multipart.abort(self._store, _ROOT, lambda path: is_abandoned(path.partition("/")[0]))

    def runs(self) -> list[str]:
        with _as_os_error():
            return [prefix.rpartition("/")[2] for prefix in self._store.list_with_delimiter(_ROOT)["common_prefixes"]]

    def check(self) -> None:
        self._before_use()
        with _as_os_error():
            self._quick_store.list_with_delimiter(f"{_ROOT}/none")


class Scratch:
    """This process's temporary folders. It locks them, so an unlocked folder is a dead process's and is deleted."""

    def __init__(self, settings: Settings) -> None:
        parent = private_folder(settings.data_dir.absolute() / "scratch")
        parent_lock = _lock(parent, fcntl.LOCK_EX)
        for other in parent.iterdir():
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                os.close(_lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                shutil.rmtree(other, ignore_errors=True)
        self._root = Path(tempfile.mkdtemp(dir=parent))
        _lock(self._root, fcntl.LOCK_EX)
        os.close(parent_lock)

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._root, ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lock(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
