"""Keeps the candidate's copies of the module variables that it may use in step with the scorer's."""

import hashlib
from dataclasses import dataclass
from typing import Any

from evolve.executor.worker.separation.arguments import ArgumentPickler, Crossing
from evolve.executor.worker.separation.changes import ATOMS, ClassAttributes, assign_variable
from evolve.program import Separation

_SMALL_BYTES = 1 << 12
_ALWAYS_CHECKED_CALLS = 16


@dataclass
class _Sent:
    value: Any
    digest: bytes
    changes: bool
    """Whether it is checked for changes in place before every call."""


class SharedVariables:
    """Finds the variables that the scorer has set or changed since the candidate was last told."""

    def __init__(self, separation: Separation, crossing: Crossing) -> None:
        self._crossing = crossing
        self._places = [(name, *name.split("::")) for name in separation.variables]
        self._changing = frozenset(separation.changing_variables)
        self._defined = frozenset(separation.definitions)
        self._sent: dict[str, _Sent] = {}
        self._calls = 0

    def list_updates(self) -> dict[str, bytes]:
        """Return the pickle of each variable that must be sent.

        A large one that no code is known to change is compared only before the first calls, and then ever less often.
        """
        if not self._places:
            return {}
        self._calls += 1
        checks_all = self._calls <= _ALWAYS_CHECKED_CALLS or self._calls.bit_count() == 1
        modules, updates = self._crossing.modules.loaded(), {}
        for name, path, variable in self._places:
            if path not in modules or variable not in (namespace := vars(modules[path])):
                continue
            value, sent = namespace[variable], self._sent.get(name)
            if name in self._defined and isinstance(value, type):
                data = ((key, item) for key, item in vars(value).items() if not hasattr(item, "__get__"))
                value = ClassAttributes(each for each in data if not each[0].startswith(("__", "_abc_")))
            if sent and sent.value is value and (type(value) in ATOMS or not (sent.changes or checks_all)):
                continue
            digest, size = self._digest(value)
            if not sent or sent.digest != digest:
                updates[name] = ArgumentPickler(self._crossing).dump_all([value])
            changes = name in self._changing or size < _SMALL_BYTES or bool(sent and (sent.changes or name in updates))
            self._sent[name] = _Sent(value, digest, changes)
        return updates

    def take_back(self, name: str, value: Any) -> None:
        """Set a variable to the value that the target gave it."""
        path, variable = name.split("::")
        assign_variable(namespace := vars(self._crossing.modules.loaded()[path]), variable, value)
        self._sent[name] = _Sent(namespace[variable], self._digest(namespace[variable])[0], changes=True)

    def _digest(self, value: object) -> tuple[bytes, int]:
        content = ArgumentPickler(self._crossing, is_trial=True).dump_all([value])
        return content if len(content) < _SMALL_BYTES else hashlib.blake2b(content).digest(), len(content)
