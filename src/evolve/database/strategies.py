"""The strategy plug, and the built-in ways to sample a parent."""

import math
import random
import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from evolve.database.overview import Niches
from evolve.errors import InvalidConfigError
from evolve.program import Program, number_of

POPULATION_BOUND = 200


class SamplingStrategy(ABC):
    """Picks parents. The programs that it sees are all `ok`, oldest first, each with a `rank` (0 is best)."""

    rng = random.Random()
    """A run replaces it with a seeded one."""

    _bound = POPULATION_BOUND
    _next = 0
    """The number of the candidate whose parent is being picked."""
    _shares_with_the_front = False
    """Whether, with several objectives, some parents are drawn from the Pareto front in its place."""

    @abstractmethod
    def sample(self, programs: Sequence[Program]) -> Program:
        """The next parent."""

    def keep(self, programs: Sequence[Program]) -> Sequence[Program]:
        """Who stays when the population outgrows its bound.

        Here the best, one for each score first; the shortest for their score; and the newest.
        """
        ties: Counter[int] = Counter()
        order = {}
        for program in sorted(programs, key=standing):
            order[program.id] = (ties[program.rank], program.rank)
            ties[program.rank] += 1
        best = set(sorted(order, key=order.__getitem__)[: POPULATION_BOUND // 2])
        newest = {program.id for program in programs[-POPULATION_BOUND // 4 :]}
        shortest = {program.id for program in _shortest_for_their_score(programs)[-POPULATION_BOUND // 10 :]}
        staying = best | shortest | newest
        return [program for program in programs if program.id in staying]

    def _kin(self, programs: Sequence[Program]) -> Sequence[Program]:
        """Those that the next candidate may borrow from."""
        return programs

    def _niches(self, programs: Sequence[Program]) -> "Niches | None":
        """How it divides the programs, for the page."""
        return None


class WeightedSamplingStrategy(SamplingStrategy):
    """Picks a score, with a weight of `(rank + 1) ** -pressure`, and then mostly the shortest program that has it.

    A share `brevity` of the parents come instead from the programs that no shorter one equals or beats. Those have
    room to grow in another direction when the best have none.
    """

    _shares_with_the_front = True

    def __init__(self, pressure: float = 1.5, brevity: float = 0.4) -> None:
        if not 0 <= pressure <= 100:
            raise ValueError("`pressure` must be from 0 to 100")
        if not 0 <= brevity <= 1:
            raise ValueError("`brevity` must be from 0 to 1")
        self.pressure = pressure
        self.brevity = brevity

    def sample(self, programs: Sequence[Program]) -> Program:
        if self.rng.random() < self.brevity:
            return self.rng.choice(_shortest_for_their_score(programs))
        ranks = sorted({program.rank for program in programs})
        [rank] = self.rng.choices(ranks, [(rank + 1) ** -self.pressure for rank in ranks])
        tied = [program for program in programs if program.rank == rank]
        return min(tied, key=standing) if self.rng.random() < 0.7 else self.rng.choice(tied)


class TournamentSamplingStrategy(SamplingStrategy):
    """The best of `size` that are drawn at random."""

    _shares_with_the_front = True

    def __init__(self, size: int = 16) -> None:
        self.size = whole("size", size, 1000)

    def sample(self, programs: Sequence[Program]) -> Program:
        return min(self.rng.choices(programs, k=self.size), key=standing)


class LinearSamplingStrategy(SamplingStrategy):
    """Always the newest."""

    def sample(self, programs: Sequence[Program]) -> Program:
        return programs[-1]


class RandomSamplingStrategy(SamplingStrategy):
    """Any, with equal chance."""

    def sample(self, programs: Sequence[Program]) -> Program:
        return self.rng.choice(programs)


class BestSamplingStrategy(SamplingStrategy):
    """Always the best."""

    def sample(self, programs: Sequence[Program]) -> Program:
        return min(programs, key=standing)


def whole(name: str, value: int, most: int) -> int:
    """A strategy's option, if it is a whole number within its bounds."""
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"`{name}` must be a whole number from 1 to {most:,}")
    return value


def standing(program: Program) -> tuple[int, int]:
    """Sorts the better first, and of equals the shorter."""
    return program.rank, len(program.code) + sum(len(text) for texts in program.helpers.values() for text in texts)


def _shortest_for_their_score(programs: Sequence[Program]) -> list[Program]:
    """The Pareto front of score and length, best first."""
    front, shortest = [], math.inf
    for (_, length), place in sorted((standing(program), place) for place, program in enumerate(programs)):
        if length < shortest:
            front.append(programs[place])
            shortest = length
    return front


_MOST_NICHES = 1000
_TOKEN = re.compile(r"\b[^\W\d]\w*|[^\w\s]")


class IslandsSamplingStrategy(SamplingStrategy):
    """Candidate n lives on island `n % islands`, so a resumed run finds the islands as they were.

    They form a ring. After every `migration_interval` candidates of its own, each takes in its neighbour's best.
    """

    def __init__(self, islands: int = 4, migration_interval: int = 25) -> None:
        self.islands = whole("islands", islands, _MOST_NICHES)
        self.migration_interval = whole("migration_interval", migration_interval, 1_000_000)
        self._bound = max(POPULATION_BOUND, 6 * islands)

    def sample(self, programs: Sequence[Program]) -> Program:
        return _weighted(self, self._kin(programs))

    def keep(self, programs: Sequence[Program]) -> Sequence[Program]:
        by_island: dict[int, dict[int, Program]] = defaultdict(dict)
        for program in sorted(programs[1:], key=standing):
            by_island[number_of(program.id) % self.islands].setdefault(program.rank, program)
        room = self._bound * 2 // 3 // self.islands
        kept = {program.id for members in by_island.values() for program in list(members.values())[:room]}
        return [programs[0], *(program for program in programs if program.id in kept)]

    def _kin(self, programs: Sequence[Program]) -> Sequence[Program]:
        """The island of the next candidate. The oldest program, as a rule the original, is on all of them."""
        here, epoch = self._next % self.islands, self.islands * self.migration_interval
        members, migrants = [programs[0]], []
        for program in programs[1:]:
            number = number_of(program.id)
            if number % self.islands == here:
                members.append(program)
            elif (number + 1) % self.islands == here and number < self._next - self._next % epoch:
                migrants.append(program)
        return members + sorted(migrants, key=standing)[:1]

    def _niches(self, programs: Sequence[Program]) -> Niches:
        numbers = [number_of(program.id) for program in sorted(programs[1:], key=standing, reverse=True)]
        best = dict(sorted({number % self.islands: number for number in numbers}.items()))
        return Niches(kind="islands", cells=[[island] for island in best], programs=list(best.values()))


class MapElitesSamplingStrategy(SamplingStrategy):
    """Keeps the best program in each cell of a grid. Each feature's values are cut into `bins` equal shares."""

    def __init__(self, features: str | Sequence[str] = ("size", "structure"), bins: int = 8) -> None:
        self.features = [name.strip() for name in features.split(",")] if isinstance(features, str) else list(features)
        if not 1 <= len(self.features) <= 8 or not all(isinstance(name, str) for name in self.features):
            raise ValueError("`features` must be from one to eight names")
        self._has_checked = False
        self.bins = whole("bins", bins, _MOST_NICHES)
        self._bound = max(POPULATION_BOUND, min(2 * bins ** len(self.features), _MOST_NICHES))

    def sample(self, programs: Sequence[Program]) -> Program:
        if not self._has_checked:
            self._require_features(programs[0])
            self._has_checked = True
        elites = list(self._elites(programs).values())
        return self.rng.choice(elites) if self.rng.random() < 0.3 else _weighted(self, elites)

    def keep(self, programs: Sequence[Program]) -> Sequence[Program]:
        kept = {program.id for program in list(self._elites(programs).values())[: self._bound * 3 // 4]}
        return [program for program in programs if program.id in kept]

    def _niches(self, programs: Sequence[Program]) -> Niches:
        elites, bins = self._elites(programs), []
        for name in self.features:
            members = defaultdict(list)
            for place, value in zip(self._bins(name, programs), _values(name, programs), strict=True):
                members[place].append(value)
            bins.append([_range(members[place]) for place in range(self.bins)])
        numbers = [number_of(program.id) for program in elites.values()]
        return Niches(kind="grid", axes=self.features, bins=bins, cells=list(map(list, elites)), programs=numbers)

    def _elites(self, programs: Sequence[Program]) -> dict[tuple[int, ...], Program]:
        """By cell, best first."""
        ordered, elites = sorted(programs, key=standing), dict[tuple[int, ...], Program]()
        cells = zip(*(self._bins(name, ordered) for name in self.features), strict=True)
        for cell, program in zip(cells, ordered, strict=True):
            elites.setdefault(cell, program)
        return elites

    def _bins(self, feature: str, programs: Sequence[Program]) -> list[int]:
        """Programs without the feature share a bin of their own."""
        values = _values(feature, programs)
        known = sorted({value for value in values if value == value})
        return [bisect_left(known, value) * self.bins // len(known) if value == value else -1 for value in values]

    def _require_features(self, original: Program) -> None:
        for name in (name for name in self.features if name not in original.metrics and name not in _OF_THE_CODE):
            names = ", ".join(f'"{known}"' for known in dict.fromkeys([*original.metrics, *_OF_THE_CODE]))
            raise InvalidConfigError(f'`strategy_config` names the feature "{name}". Those that exist are {names}.')


@lru_cache(maxsize=2 * _MOST_NICHES)
def _structure(code: str) -> int:
    """How many different names, keywords and operators it has, in any language."""
    return len(set(_TOKEN.findall(code)))


_OF_THE_CODE: dict[str, Callable[[Program], float]] = {
    "size": lambda program: standing(program)[1],
    "structure": lambda program: _structure(program.code),
}


def _values(feature: str, programs: Sequence[Program]) -> list[float]:
    measure = _OF_THE_CODE.get(feature, lambda program: math.nan)
    return [each.metrics[feature] if feature in each.metrics else measure(each) for each in programs]


def _range(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end(values):.4g}" for end in (min, max))) if values else ""


def _weighted(strategy: SamplingStrategy, programs: Sequence[Program]) -> Program:
    """As the default strategy would pick, if these were all the programs."""
    ranks = {rank: place for place, rank in enumerate(sorted({program.rank for program in programs}))}
    picker = WeightedSamplingStrategy()
    picker.rng = strategy.rng
    picked = picker.sample([replace(program, rank=ranks[program.rank]) for program in programs])
    return next(program for program in programs if program.id == picked.id)


STRATEGIES: dict[str, type[SamplingStrategy]] = {
    "weighted": WeightedSamplingStrategy,
    "linear": LinearSamplingStrategy,
    "random": RandomSamplingStrategy,
    "best": BestSamplingStrategy,
    "tournament": TournamentSamplingStrategy,
    "map_elites": MapElitesSamplingStrategy,
    "islands": IslandsSamplingStrategy,
}
