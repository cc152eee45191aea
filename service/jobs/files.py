"""Where files are kept: each run's in the object store, and those of work in hand in a scratch folder."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, S3Store, from_url

from jax2tflite.service.jobs.database import STORE_VERSION
from jax2tflite.service.settings import PREFIX, Misconfigured, Settings

_ROOT = f"v{STORE_VERSION}/runs"
_CHUNK_BYTES = 8 << 20
# S3 takes 10,000 parts, so this allows 160 GB, and with four at a time bounds an upload's memory.
_PART_BYTES, _PARTS_AT_ONCE = 16 << 20, 4

INPUTS = "inputs"


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """To callers, a store that fails is a disk that fails."""
    try:
        yield
    except BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from error


class Files:
    """A file appears whole or not at all."""

    def __init__(self, settings: Settings) -> None:
        self._store: ObjectStore
        if settings.storage_url:
            try:
                self._store = from_url(
                    settings.storage_url,
                    # Plain HTTP still takes an endpoint that asks for it.
                    client_options={"timeout": "5m", "allow_http": True},
                    retry_config={"max_retries": 3},
                )
            except (BaseError, ValueError):
                raise Misconfigured(f"{PREFIX}STORAGE_URL must look like s3://bucket/prefix.") from None
        else:
            self._store = LocalStore(settings.data_dir.absolute() / "files", mkdir=True)

    def put(self, run: str, name: str, source: Path) -> None:
        """Once this returns, the file outlives a power cut."""
        path = Path(_ROOT, run, name)
        with _as_os_error():
            self._store.put(str(path), source, chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
        if isinstance(self._store, LocalStore):
            root = Path(self._store.prefix or "")
            for entry in (path, *path.parents, Path("..")):  # Any of the folders may be new too.
                _sync(root / entry)

    def read(self, run: str, name: str) -> Iterator[memoryview]:
        """Raises at once, and not on the first chunk, if the file cannot be had."""
        path = f"{_ROOT}/{run}/{name}"
        with _as_os_error():
            size = self._store.head(path)["size"]

        # By ranges, since obstore streams a local file in pieces so small that they cost more than the copy.
        def chunks() -> Iterator[memoryview]:
            with _as_os_error():
                for start in range(0, size, _CHUNK_BYTES):
                    yield memoryview(self._store.get_range(path, start=start, end=min(start + _CHUNK_BYTES, size)))

        return chunks()

    def fetch(self, run: str, name: str, target: Path) -> None:
        target.parent.mkdir(exist_ok=True)
        with target.open("wb") as file:
            file.writelines(self.read(run, name))

    def delete(self, run: str, under: str = "") -> None:
        prefix = f"{_ROOT}/{run}/{under}".rstrip("/")
        if isinstance(self._store, LocalStore):
            # The store's own listing hides the half-written files of a process that was killed.
            shutil.rmtree(Path(self._store.prefix or "", prefix), ignore_errors=True)
            return
        with _as_os_error():
            self._store.delete([file["path"] for file in self._store.list(prefix).collect()])

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        """Drop what killed processes had half sent to S3, for the runs that `is_abandoned` picks by their ids."""
        if isinstance(self._store, S3Store):
            from jax2tflite.service.jobs import multipart  # botocore is slow to load

            multipart.abort(self._store, _ROOT, lambda path: is_abandoned(path.partition("/")[0]))

    def runs(self) -> list[str]:
        with _as_os_error():
            return [prefix.rpartition("/")[2] for prefix in self._store.list_with_delimiter(_ROOT)["common_prefixes"]]

    def check(self) -> None:
        with _as_os_error():
            self._store.list_with_delimiter(f"{_ROOT}/none")


class Scratch:
    """This process's temporary folders. It holds a lock on them, so those that nobody has locked are a dead one's."""

    def __init__(self, settings: Settings) -> None:
        parent = settings.data_dir.absolute() / "scratch"
        parent.mkdir(parents=True, exist_ok=True)
        turn = _lock(parent, fcntl.LOCK_EX)
        for other in parent.iterdir():
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                os.close(_lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB))
                shutil.rmtree(other, ignore_errors=True)
        self._root = Path(tempfile.mkdtemp(dir=parent))
        _lock(self._root, fcntl.LOCK_EX)
        os.close(turn)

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
