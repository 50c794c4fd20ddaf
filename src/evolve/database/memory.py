"""Storage that ends with the process."""

import threading
import time

from evolve.database.storage import Storage


class MemoryStorage(Storage):
    """Keeps runs in this process's memory. `Storage` describes the methods."""

    def __init__(self) -> None:
        self._logs: dict[str, list[str]] = {}
        self._blobs: dict[str, dict[str, bytes]] = {}
        self._leases: dict[str, tuple[str, float]] = {}
        self._lock = threading.Lock()

    def append(self, run: str, record: str) -> int:
        with self._lock:
            log = self._logs.setdefault(run, [])
            log.append(record)
            return len(log) - 1

    def read(self, run: str, start: int, limit: int) -> list[str]:
        return self._logs.get(run, [])[start : start + limit]

    def put(self, run: str, name: str, content: bytes) -> None:
        self._blobs.setdefault(run, {})[name] = content

    def get(self, run: str, name: str) -> bytes | None:
        return self._blobs.get(run, {}).get(name)

    def delete(self, run: str, name: str) -> None:
        self._blobs.get(run, {}).pop(name, None)

    def claim(self, run: str, owner: str, seconds: float) -> str:
        with self._lock:
            holder, expires = self._leases.get(run, (owner, 0.0))
            if holder == owner or expires <= time.monotonic():
                self._leases[run] = (owner, time.monotonic() + seconds)
            return self._leases[run][0]

    def runs(self) -> list[str]:
        return list(self._logs)

    def delete_run(self, run: str) -> None:
        for table in (self._logs, self._blobs, self._leases):
            table.pop(run, None)
