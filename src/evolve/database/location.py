"""Opens the storage that the `database` setting names."""

from collections.abc import Iterable
from pathlib import Path

from evolve import plugins
from evolve.database.memory import MemoryStorage
from evolve.database.sqlite import SQLiteStorage
from evolve.database.storage import Storage
from evolve.errors import InvalidConfigError


def open_storage(location: str, folders: Iterable[Path] = ()) -> Storage:
    """Open a path, a Redis address, `memory`, a plugin's name or `module:Class`. Modules may also be in `folders`."""
    if plugins.is_file(location):
        return SQLiteStorage(Path(location))
    if location == "memory":
        return MemoryStorage()
    if location.startswith(("redis://", "rediss://", "unix://")):
        from evolve.database.redis import RedisStorage

        return RedisStorage(location)
    if "://" in location:
        scheme = location.partition("://")[0]
        raise InvalidConfigError(
            f'The `database` cannot be a {scheme}:// address. Give a path, redis://, "memory" or module:Class.'
        )
    storage: Storage = plugins.build("database", plugins.load_class("database", location, Storage, folders))
    return storage
