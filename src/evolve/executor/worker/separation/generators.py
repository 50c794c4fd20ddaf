"""Gives the candidate random generators of its own, so that it can neither shift nor foresee the scorer's draws.

If the scorer draws no more from a generator, the candidate gets an exact copy, and scores as it would in a plain run.
Otherwise it gets another stream, which depends only on that generator's state.
"""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from evolve.executor.worker.separation.facts import Facts

_GLOBAL = ("random", "numpy.random")
_MOST_REMEMBERED = 256


def is_generator(value: object) -> bool:
    """Tell whether a value is a random generator of Python or NumPy."""
    numpy = sys.modules.get("numpy.random")
    return type(value) is random.Random or bool(numpy and type(value) in (numpy.Generator, numpy.RandomState))


def derive_seed(state: object) -> int:
    """Return a seed from which nothing can be told of the state."""
    return int.from_bytes(hashlib.blake2b(pickle.dumps(state)).digest()[:4], "big")


def set_global_state(name: str, state: Any) -> None:
    """Seed a module's generator with a number, or give it a whole state."""
    module = __import__(name, fromlist=["seed"])
    if isinstance(state, int):
        module.seed(state)
    else:
        (module.setstate if name == "random" else module.set_state)(state)


def get_global_state(name: str) -> Any:
    """Return the state of a module's generator."""
    return random.getstate() if name == "random" else sys.modules[name].get_state()


class Generators:
    """Follows the scorer's generators, and says what the candidate's must be set to."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._given: dict[str, bytes] = {}
        """The state of each global generator when the candidate's was last set, unless it has been seeded since."""
        self._passed: dict[int, tuple[int, object, bytes]] = {}
        self._count = 0
        for name in _GLOBAL:
            if module := sys.modules.get(name):
                vars(module)["seed"] = self._watch_seeding(name, module.seed)

    def list_updates(self) -> list[tuple[str, Any]]:
        """Return a state or a seed for each global generator that the scorer has seeded since the last call."""
        updates = []
        for name in _GLOBAL:
            if name not in self._given and name in sys.modules:
                state = get_global_state(name)
                self._given[name] = pickle.dumps(state)
                updates.append((name, derive_seed(state) if self._facts.has("draws", name) else state))
        return updates

    def export(self, generator: Any) -> tuple[int, bytes | None]:
        """Return the number of the candidate's twin of a generator, and a pickle if that twin must be made anew."""
        state = pickle.dumps(generator)
        number, _, given = self._passed.get(id(generator), (None, None, None))
        if number is not None and given == state:
            return number, None
        if number is not None:
            self._facts.note("draws", "arguments")
        else:
            number, self._count = self._count % _MOST_REMEMBERED, self._count + 1
            if len(self._passed) == _MOST_REMEMBERED:
                self._check_passed(*self._passed.pop(next(iter(self._passed)))[1:])
        self._passed[id(generator)] = (number, generator, state)
        if not self._facts.has("draws", "arguments"):
            return number, state
        self._facts.note("guarded")
        source = getattr(generator, "bit_generator", None)
        seed = derive_seed(state)
        return number, pickle.dumps(type(generator)(type(source)(seed) if source else seed))

    @contextmanager
    def set_aside(self, call: int) -> Iterator[None]:
        """Give callbacks a stream of their own, so that how often they are called shifts no later draw."""
        saved = {name: get_global_state(name) for name in _GLOBAL if self._facts.has("draws", name)}
        given = dict(self._given)
        for name, state in saved.items():
            set_global_state(name, derive_seed((call, state)))
        try:
            yield
        finally:
            for name, state in saved.items():
                set_global_state(name, state)
            self._given = given

    def note_draws(self) -> None:
        """At the end of a survey, record which generators the scorer drew from after it had passed them on."""
        for name in list(self._given):
            self._check_global(name)
        for _, generator, state in self._passed.values():
            self._check_passed(generator, state)

    def _check_global(self, name: str) -> None:
        given = self._given.pop(name, None)
        if self._facts.is_survey and given and given != pickle.dumps(get_global_state(name)):
            self._facts.note("draws", name)

    def _check_passed(self, generator: object, given: bytes) -> None:
        if self._facts.is_survey and pickle.dumps(generator) != given:
            self._facts.note("draws", "arguments")

    def _watch_seeding(self, name: str, seed: Callable[..., None]) -> Callable[..., None]:
        def seed_and_notice(*args: Any, **kwargs: Any) -> None:
            self._check_global(name)
            seed(*args, **kwargs)

        return seed_and_notice
