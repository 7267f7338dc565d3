"""What `cache_dir` holds: small texts that can be made again, and are whenever there is any doubt."""

import contextlib
import functools
import hashlib
import logging
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger(__name__)

MAX_BYTES = 2**26  # a model takes a few MB
_ABANDONED_SECONDS = 3600
# The folder is the user's choice, and may hold their own files. Only these are ever deleted.
_ENTRY, _PARTIAL = ".litert-lm-entry", ".litert-lm-partial"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class DiskCache:
    """A key must hold all that its text depends on. A file begins with the digest of its key and text."""

    folder: Path

    def _path(self, key: str) -> Path:
        return self.folder / (digest(key.encode())[:32] + _ENTRY)

    def get(self, key: str) -> str | None:
        try:
            check, _, text = self._path(key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return text.decode() if check == digest(key.encode() + text).encode() else None

    def put(self, key: str, text: str) -> None:
        """Other processes see the whole entry or none of it. A folder that cannot be written only costs time."""
        partial = self.folder / (uuid.uuid4().hex + _PARTIAL)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            _prune(self.folder)
            partial.write_bytes(f"{digest((key + text).encode())}\n{text}".encode())
            os.replace(partial, self._path(key))
        except OSError as error:
            logger.info("Nothing is kept in %s: %s", self.folder, error)
            with contextlib.suppress(OSError):
                partial.unlink()

    def is_writable(self) -> bool:
        probe = uuid.uuid4().hex
        self.put(probe, "probe")
        kept = self.get(probe) is not None
        with contextlib.suppress(OSError):
            self._path(probe).unlink()
        return kept


@functools.cache
def _prune(folder: Path) -> None:
    """Before a process first writes: deletes what killed writers left, and the oldest entries past MAX_BYTES."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process may be pruning too
            if path.suffix == _ENTRY:
                status = path.stat()
                entries.append((status.st_mtime, max(status.st_size, 4096), path))
            elif path.suffix == _PARTIAL and path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
