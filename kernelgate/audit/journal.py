"""What an audit has found so far, saved as it goes so that it can resume."""

import contextlib
import json
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelgate.errors import SetupError

PATH = Path(".kernelgate", "audit.sqlite")
VERSION = 1


class Journal:
    """Plain data by section and key, for any number of threads and processes."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with self._guarded():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._base = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=60)
            if (version := self._base.execute("PRAGMA user_version").fetchone()[0]) not in (0, VERSION):
                raise sqlite3.Error(f"it has version {version}, and this release reads version {VERSION}")
            self._base.execute(f"PRAGMA user_version = {VERSION}")
            self._base.execute("CREATE TABLE IF NOT EXISTS notes (section, key, value, PRIMARY KEY (section, key))")

    def read(self, section: str) -> dict[str, Any]:
        with self._guarded():
            rows = self._base.execute("SELECT key, value FROM notes WHERE section = ?", [section])
            return {key: json.loads(value) for key, value in rows}

    def write(self, section: str, key: str, value: Any) -> None:
        with self._guarded():
            self._base.execute("REPLACE INTO notes VALUES (?, ?, ?)", [section, key, json.dumps(value)])

    def close(self) -> None:
        with self._guarded():
            self._base.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"can't use {self._path}: {error}. Delete it, or name another with --journal") from None
