"""Storage on a Redis server."""

import marshal
import os
import tempfile
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from tenacity import Retrying, retry_if_exception_type, retry_if_not_exception_type, wait_fixed

from evolve.database.storage import Storage
from evolve.errors import DatabaseError, InvalidConfigError, importing_extra
from evolve.masking import Mask, find_passwords, without_password

with importing_extra("redis", "A redis:// database"):
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

PATIENCE_SECONDS = 30.0
_SOCKET_SECONDS = 10
_OUTAGES = (redis.ConnectionError, redis.TimeoutError)
_RUNS = "evolve:runs"

_Answer = TypeVar("_Answer")

# Each writer numbers its writes, and the server remembers the last. So a write that is sent again is not made twice,
# and a server that has lost some says from where.
_WRITE = """
local writer, runs, log, blobs, lease = unpack(KEYS)
local number, action, run, name, content = tonumber(ARGV[1]), ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local state = redis.call('HMGET', writer, 'number', 'answer')
local last, answer = tonumber(state[1]) or 0, tonumber(state[2]) or 0
if last ~= number - 1 then return {last, answer} end
answer = 0
if action == 'append' then
    answer = redis.call('RPUSH', log, content) - 1
    if answer == 0 then redis.call('RPUSH', runs, run) end
elseif action == 'put' then redis.call('HSET', blobs, name, content)
elseif action == 'delete' then redis.call('HDEL', blobs, name)
elseif action == 'delete_run' then
    redis.call('UNLINK', log, blobs, lease)
    redis.call('LREM', runs, 0, run)
end
redis.call('HSET', writer, 'number', number, 'answer', answer)
redis.call('EXPIRE', writer, 30 * 86400)
return {number, answer}
"""
_CLAIM = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return holder end
if ARGV[2] == '0' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]) end
return ARGV[1]
"""


class _Write(NamedTuple):
    """One change to the stored data."""

    action: str
    run: str
    name: str
    content: bytes


class _Journal:
    """Keeps this process's writes in a temporary file, so that they can be sent again if the server loses them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q")
        self._latest: dict[tuple[str, str], bytes] = {}
        """The blobs of a whole run, such as its summary, are put again and again. Only their last content counts."""

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, write: _Write, answer: int) -> None:
        """Keep a write, with the server's answer to it."""
        if write.action == "put" and "/" not in write.name:
            self._latest[write.run, write.name], write = write.content, write._replace(content=b"")
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        self._file.write(marshal.dumps((*write, answer)))

    def get(self, index: int) -> tuple[_Write, int]:
        """Return an earlier write and the server's answer to it."""
        self._file.seek(self._offsets[index])
        action, run, name, content, answer = marshal.load(self._file)
        return _Write(action, run, name, self._latest.get((run, name), content)), answer

    def close(self) -> None:
        """Delete the temporary file."""
        self._file.close()


class RedisStorage(Storage):
    """Keeps runs on a Redis server. It waits for a server that restarts, and repeats its own writes that were lost."""

    def __init__(self, url: str) -> None:
        self._where = without_password(url)
        self._mask = Mask(find_passwords(url))
        self._retry_seconds = 0.0
        self._lock = threading.RLock()
        self._writer = f"evolve:writer:{os.urandom(12).hex()}"
        try:
            self._client: Any = redis.Redis.from_url(
                url, socket_timeout=_SOCKET_SECONDS, socket_connect_timeout=_SOCKET_SECONDS, retry=Retry(NoBackoff(), 0)
            )
            self._call_with_retries(self._client.ping)
        except (ValueError, TypeError):  # Its message may quote a part of the password.
            raise InvalidConfigError(
                f"The `database` {self._where} is not a valid address. Write redis://[:password@]host:port/0, "
                "with any / # ? or @ in the password percent-encoded."
            ) from None
        self._retry_seconds = PATIENCE_SECONDS
        self._write_script, self._claim_script = map(self._client.register_script, (_WRITE, _CLAIM))
        self._journal = _Journal()

    def warnings(self) -> list[str]:
        with suppress(redis.RedisError):  # Hosted servers do not show their settings.
            settings = {**self._client.config_get("save"), **self._client.config_get("appendonly")}
            if settings == {"save": "", "appendonly": "no"}:
                return [
                    f"{self._where} keeps nothing on disk, so its runs end with it. Start it with --appendonly yes."
                ]
        return []

    def append(self, run: str, record: str) -> int:
        return self._write(_Write("append", run, "", record.encode()))

    def read(self, run: str, start: int, limit: int) -> list[str]:
        found = self._read(lambda: self._client.lrange(_make_key(run, "log"), start, start + limit - 1))
        return [record.decode() for record in found]

    def put(self, run: str, name: str, content: bytes) -> None:
        self._write(_Write("put", run, name, content))

    def get(self, run: str, name: str) -> bytes | None:
        content: bytes | None = self._read(lambda: self._client.hget(_make_key(run, "blobs"), os.fsencode(name)))
        return content

    def delete(self, run: str, name: str) -> None:
        self._write(_Write("delete", run, name, b""))

    def claim(self, run: str, owner: str, seconds: float) -> str:
        holder = self._call_with_retries(
            lambda: self._claim_script([_make_key(run, "lease")], [owner, round(seconds * 1000)])
        )
        return str(holder.decode())

    def runs(self) -> list[str]:
        return [run.decode() for run in self._read(lambda: self._client.lrange(_RUNS, 0, -1))]

    def delete_run(self, run: str) -> None:
        self._write(_Write("delete_run", run, "", b""))

    def close(self) -> None:
        if len(self._journal) and self._retry_seconds:
            with suppress(redis.RedisError):
                self._client.delete(self._writer)
        self._journal.close()
        self._client.close()

    def _read(self, command: Callable[[], _Answer]) -> _Answer:
        """Run a read. If it finds nothing and the server has lost writes, repeat those writes and read again."""
        answer = self._call_with_retries(command)
        if answer or not len(self._journal):
            return answer
        if int(self._call_with_retries(lambda: self._client.hget(self._writer, "number")) or 0) >= len(self._journal):
            return answer
        self._write(_Write("check", "", "", b""))  # What is missing may have been lost in a restart.
        return self._call_with_retries(command)

    def _write(self, write: _Write) -> int:
        """Send a write, after any earlier ones that the server has lost, and return the server's answer."""
        with self._lock:
            goal = number = len(self._journal) + 1
            while True:
                sent, expected = (write, None) if number == goal else self._journal.get(number - 1)
                last, answer = self._send(number, sent)
                if last == number and expected not in (None, answer):
                    raise DatabaseError(f"{self._where} has lost a part of run {sent.run} that cannot be put back.")
                if last == goal:
                    self._journal.add(write, answer)
                    return answer
                number = last + 1

    def _send(self, number: int, write: _Write) -> tuple[int, int]:
        """Send one numbered write. Return the number of the last write that the server has, and its answer."""
        keys = [self._writer, _RUNS, *(_make_key(write.run, part) for part in ("log", "blobs", "lease"))]
        arguments: list[Any] = [number, write.action, write.run, os.fsencode(write.name), write.content]
        last, answer = self._call_with_retries(lambda: self._write_script(keys, arguments))
        return last, answer

    def _call_with_retries(self, command: Callable[[], _Answer]) -> _Answer:
        """Run a command, and retry while the server is unreachable. After one long outage, it no longer waits."""
        retrying = Retrying(
            retry=retry_if_exception_type(_OUTAGES) & retry_if_not_exception_type(redis.AuthenticationError),
            wait=wait_fixed(0.1),
            stop=lambda state: (state.seconds_since_start or 0) >= self._retry_seconds,
            reraise=True,
        )
        try:
            return retrying(command)
        except redis.AuthenticationError as error:
            raise self._make_error(error, "Put the right password in the address: redis://:password@host.") from None
        except _OUTAGES as error:
            waited = f" Evolve waited {self._retry_seconds:g} s." if self._retry_seconds else ""
            self._retry_seconds = 0
            raise self._make_error(error, f"Start the server, or name another `database`.{waited}") from None
        except redis.RedisError as error:
            raise self._make_error(error, "Fix that, or name another `database`.") from None

    def _make_error(self, error: Exception, remedy: str) -> DatabaseError:
        return DatabaseError(
            f"The database {self._where} cannot be used: {self._mask(str(error)).rstrip('.')}.\n{remedy}"
        )


def _make_key(run: str, part: str) -> str:
    return f"evolve:run:{run}:{part}"
