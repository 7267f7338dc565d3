"""What `cache_dir` holds: small texts that can be made again, and are whenever there is any doubt."""

import contextlib
import hashlib
import logging
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger(__name__)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class DiskCache:
    """A key must hold all that its text depends on. A file begins with the digest of its key and text."""

    folder: Path

    def _path(self, key: str) -> Path:
        return self.folder / digest(key.encode())[:32]

    def get(self, key: str) -> str | None:
        try:
            check, _, text = self._path(key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return text.decode() if check == digest(key.encode() + text).encode() else None

    def put(self, key: str, text: str) -> None:
        """Other processes see the whole entry or none of it. A folder that cannot be written only costs time."""
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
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
