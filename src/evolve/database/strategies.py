"""The base class of sampling strategies, which plugins may extend, and the built-in strategies."""

import math
import random
import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count, islice

from evolve.database.overview import Niches
from evolve.errors import InvalidConfigError
from evolve.program import Program, number_of

POPULATION_BOUND = 200
_MOST_NICHES = 1000
_PRESSURE, _BREVITY = 1.5, 0.4
_TOKEN = re.compile(r"\b[^\W\d]\w*|[^\w\s]")


class SamplingStrategy(ABC):
    """Picks the parent of each new candidate.

    A subclass must define `sample`, and may override any other member. The programs that it is given all have the
    status `ok` and come oldest first. Test a subclass with `evolve.testing.StrategyContract`.
    """

    rng = random.Random()
    """The source of random choices. A run replaces it with a seeded one."""

    max_population = POPULATION_BOUND
    """The most programs that the population may have. When it has more, the run calls `keep`."""
    candidate_number = 0
    """The number of the candidate whose parent is being picked. The run sets it before each call of `sample`."""
    allows_pareto_parents = False
    """Whether a run with several objectives may draw some parents from the Pareto front, without calling `sample`."""

    @abstractmethod
    def sample(self, programs: Sequence[Program]) -> Program:
        """Pick the next parent.

        Args:
            programs: The population, which is never empty. Each program has a `rank`, and 0 is best.

        Returns:
            One of `programs`.
        """

    def keep(self, programs: Sequence[Program]) -> Sequence[Program]:
        """Choose the programs that stay when the population is too large.

        The default keeps the best, taking one for each score first, then the shortest for their score, and the newest.
        The run also keeps its best program and the Pareto front.

        Args:
            programs: The population.

        Returns:
            The programs that stay. If they are still too many, the default rule is applied to them.
        """
        ties: Counter[int] = Counter()
        order = {}
        for program in sorted(programs, key=rank_and_length):
            order[program.id] = (ties[program.rank], program.rank)
            ties[program.rank] += 1
        best = set(sorted(order, key=order.__getitem__)[: POPULATION_BOUND // 2])
        newest = {program.id for program in programs[-POPULATION_BOUND // 4 :]}
        shortest = {program.id for program in _find_shortest_for_their_score(programs)[-POPULATION_BOUND // 10 :]}
        staying = best | shortest | newest
        return [program for program in programs if program.id in staying]

    def select_relatives(self, programs: Sequence[Program]) -> Sequence[Program]:
        """Choose the programs that the next candidate may borrow ideas from. The default is all of them.

        Args:
            programs: The population.

        Returns:
            Some of `programs`. The proposer is shown the best few beside the parent.
        """
        return programs

    def describe_niches(self, programs: Sequence[Program]) -> "Niches | None":
        """Describe how the strategy divides the population, for the dashboard.

        Args:
            programs: The population.

        Returns:
            An `evolve.database.overview.Niches`, or `None` if the population is not divided.
        """
        return None


class WeightedSamplingStrategy(SamplingStrategy):
    """Picks a score with a weight of `(rank + 1) ** -pressure`, and then usually the shortest program that has it.

    A share `brevity` of the parents come instead from the programs that no shorter program equals or beats. Those have
    room to grow in another direction when the best have none.
    """

    allows_pareto_parents = True

    def __init__(self, pressure: float = _PRESSURE, brevity: float = _BREVITY) -> None:
        if not 0 <= pressure <= 100:
            raise ValueError("`pressure` must be from 0 to 100")
        if not 0 <= brevity <= 1:
            raise ValueError("`brevity` must be from 0 to 1")
        self.pressure = pressure
        self.brevity = brevity

    def sample(self, programs: Sequence[Program]) -> Program:
        return _sample_weighted(self.rng, programs, self.pressure, self.brevity, closes_gaps=False)


class LeaderSamplingStrategy(SamplingStrategy):
    """Builds on the best program while that pays, and also on other lines of descent once it has stalled.

    It is for runs of few and costly proposals, so a program's length does not count. The search has stalled when
    `patience` programs have been scored since the best score was reached.
    """

    allows_pareto_parents = True

    def __init__(self, patience: int = 3) -> None:
        self.patience = _require_whole_number("patience", patience, 1_000_000)

    def sample(self, programs: Sequence[Program]) -> Program:
        best_rank = min(program.rank for program in programs)
        tied = [program for program in programs if program.rank == best_rank]
        leader, first = tied[-1], number_of(tied[0].id)
        since = list(islice((each for each in reversed(programs) if number_of(each.id) > first), self.patience))
        refiners = [each for each in since if each.solution_gain]
        if refiners and self.rng.random() < 0.5:
            return refiners[0]
        if len(since) < self.patience or self.rng.random() < 0.5:
            return leader
        if not (branches := self._list_branches(programs, leader)):
            return leader
        children = Counter([each.parents[0] for each in programs if each.parents])
        weights = [(1 + each.example_wins) / (1 + each.rank) / (1 + children.get(each.id, 0)) for each in branches]
        return self.rng.choices(branches, [weight**2 for weight in weights])[0]

    def _list_branches(self, programs: Sequence[Program], leader: Program) -> list[Program]:
        """Return the programs that have not been superseded by a descendant, and that the original does not beat.

        One that is the best on some example counts in any case.
        """
        ranks = {each.id: each.rank for each in programs}
        superseded = {id for each in programs for id in each.parents if each.rank <= ranks.get(id, -1)}
        worst = next((each.rank for each in programs if not each.parents), math.inf)
        open_ends = (
            each for each in programs if each.example_wins or (each.id not in superseded and each.rank <= worst)
        )
        return [each for each in open_ends if each is not leader]


class TournamentSamplingStrategy(SamplingStrategy):
    """Picks the best of `size` programs that are drawn at random."""

    allows_pareto_parents = True

    def __init__(self, size: int = 16) -> None:
        self.size = _require_whole_number("size", size, 1000)

    def sample(self, programs: Sequence[Program]) -> Program:
        return min(self.rng.choices(programs, k=self.size), key=rank_and_length)


class LinearSamplingStrategy(SamplingStrategy):
    """Always picks the newest program."""

    def sample(self, programs: Sequence[Program]) -> Program:
        return programs[-1]


class RandomSamplingStrategy(SamplingStrategy):
    """Picks any program, with equal chance."""

    def sample(self, programs: Sequence[Program]) -> Program:
        return self.rng.choice(programs)


class BestSamplingStrategy(SamplingStrategy):
    """Always picks the best program."""

    def sample(self, programs: Sequence[Program]) -> Program:
        return min(programs, key=rank_and_length)


class IslandsSamplingStrategy(SamplingStrategy):
    """Evolves separate populations on a ring of islands.

    Candidate n is on island `n % islands`, so a resumed run finds the islands as they were. After every
    `migration_interval` candidates of its own, an island receives its neighbour's best program.
    """

    def __init__(self, islands: int = 4, migration_interval: int = 25) -> None:
        self.islands = _require_whole_number("islands", islands, _MOST_NICHES)
        self.migration_interval = _require_whole_number("migration_interval", migration_interval, 1_000_000)
        self.max_population = max(POPULATION_BOUND, 6 * islands)

    def sample(self, programs: Sequence[Program]) -> Program:
        return _sample_weighted(self.rng, self.select_relatives(programs))

    def keep(self, programs: Sequence[Program]) -> Sequence[Program]:
        """Keep the oldest program, and an equal number of each island's best."""
        by_island: dict[int, dict[int, Program]] = defaultdict(dict)
        for program in sorted(programs[1:], key=rank_and_length):
            by_island[number_of(program.id) % self.islands].setdefault(program.rank, program)
        room = self.max_population * 2 // 3 // self.islands
        kept = {program.id for members in by_island.values() for program in list(members.values())[:room]}
        return [programs[0], *(program for program in programs if program.id in kept)]

    def select_relatives(self, programs: Sequence[Program]) -> Sequence[Program]:
        """Return the next candidate's island. The oldest program, usually the original, is on every island."""
        here, epoch = self.candidate_number % self.islands, self.islands * self.migration_interval
        members, migrants = [programs[0]], []
        for program in programs[1:]:
            number = number_of(program.id)
            if number % self.islands == here:
                members.append(program)
            elif (number + 1) % self.islands == here and number < self.candidate_number - self.candidate_number % epoch:
                migrants.append(program)
        return members + sorted(migrants, key=rank_and_length)[:1]

    def describe_niches(self, programs: Sequence[Program]) -> Niches:
        """Return the best program of each island."""
        numbers = [number_of(program.id) for program in sorted(programs[1:], key=rank_and_length, reverse=True)]
        best = dict(sorted({number % self.islands: number for number in numbers}.items()))
        return Niches(kind="islands", cells=[[island] for island in best], programs=list(best.values()))


class MapElitesSamplingStrategy(SamplingStrategy):
    """Keeps the best program in each cell of a grid. Each feature's values are cut into `bins` equal shares."""

    def __init__(self, features: str | Sequence[str] = ("size", "structure"), bins: int = 8) -> None:
        self.features = [name.strip() for name in features.split(",")] if isinstance(features, str) else list(features)
        if not 1 <= len(self.features) <= 8 or not all(isinstance(name, str) for name in self.features):
            raise ValueError("`features` must be from one to eight names")
        self._has_checked = False
        self.bins = _require_whole_number("bins", bins, _MOST_NICHES)
        self.max_population = max(POPULATION_BOUND, min(2 * bins ** len(self.features), _MOST_NICHES))

    def sample(self, programs: Sequence[Program]) -> Program:
        if not self._has_checked:
            self._require_features(programs[0])
            self._has_checked = True
        elites = list(self._find_elites(programs).values())
        return self.rng.choice(elites) if self.rng.random() < 0.3 else _sample_weighted(self.rng, elites)

    def keep(self, programs: Sequence[Program]) -> Sequence[Program]:
        """Keep the best program of each cell."""
        kept = {program.id for program in list(self._find_elites(programs).values())[: self.max_population * 3 // 4]}
        return [program for program in programs if program.id in kept]

    def describe_niches(self, programs: Sequence[Program]) -> Niches:
        """Return the grid, with the best program of each cell."""
        elites, bins = self._find_elites(programs), []
        for name in self.features:
            members = defaultdict(list)
            for place, value in zip(self._assign_bins(name, programs), _measure_feature(name, programs), strict=True):
                members[place].append(value)
            bins.append([_format_range(members[place]) for place in range(self.bins)])
        numbers = [number_of(program.id) for program in elites.values()]
        return Niches(kind="grid", axes=self.features, bins=bins, cells=list(map(list, elites)), programs=numbers)

    def _find_elites(self, programs: Sequence[Program]) -> dict[tuple[int, ...], Program]:
        """Return the best program of each cell, best first."""
        ordered, elites = sorted(programs, key=rank_and_length), dict[tuple[int, ...], Program]()
        cells = zip(*(self._assign_bins(name, ordered) for name in self.features), strict=True)
        for cell, program in zip(cells, ordered, strict=True):
            elites.setdefault(cell, program)
        return elites

    def _assign_bins(self, feature: str, programs: Sequence[Program]) -> list[int]:
        """Return each program's bin for one feature. Programs without the feature share bin -1."""
        values = _measure_feature(feature, programs)
        known = sorted({value for value in values if value == value})
        return [bisect_left(known, value) * self.bins // len(known) if value == value else -1 for value in values]

    def _require_features(self, original: Program) -> None:
        for name in (name for name in self.features if name not in original.metrics and name not in _CODE_FEATURES):
            names = ", ".join(f'"{known}"' for known in dict.fromkeys([*original.metrics, *_CODE_FEATURES]))
            raise InvalidConfigError(f'`strategy_config` names the feature "{name}". Those that exist are {names}.')


def _require_whole_number(name: str, value: int, most: int) -> int:
    """Return a strategy's option. Raises `ValueError` unless it is a whole number from 1 to `most`."""
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"`{name}` must be a whole number from 1 to {most:,}")
    return value


def rank_and_length(program: Program) -> tuple[int, int]:
    """Return a sort key that puts better programs first, and the shorter first among equals."""
    length = len(program.code)
    for texts in program.helpers.values():
        length += sum(map(len, texts))
    return program.rank, length


def _find_shortest_for_their_score(programs: Sequence[Program]) -> list[Program]:
    """Return the Pareto front of score and length, best first."""
    front, shortest = [], math.inf
    for (_, length), place in sorted(zip(map(rank_and_length, programs), count(), strict=False)):
        if length < shortest:
            front.append(programs[place])
            shortest = length
    return front


@lru_cache(maxsize=2 * _MOST_NICHES)
def _count_distinct_tokens(code: str) -> int:
    """Count the different names, keywords and operators in code of any language."""
    return len(set(_TOKEN.findall(code)))


_CODE_FEATURES: dict[str, Callable[[Program], float]] = {
    "size": lambda program: rank_and_length(program)[1],
    "structure": lambda program: _count_distinct_tokens(program.code),
}


def _measure_feature(feature: str, programs: Sequence[Program]) -> list[float]:
    """Return each program's value of a metric or code feature, or NaN where it has none."""
    measure = _CODE_FEATURES.get(feature, lambda program: math.nan)
    return [each.metrics[feature] if feature in each.metrics else measure(each) for each in programs]


def _format_range(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end(values):.4g}" for end in (min, max))) if values else ""


def _sample_weighted(
    rng: random.Random,
    programs: Sequence[Program],
    pressure: float = _PRESSURE,
    brevity: float = _BREVITY,
    *,
    closes_gaps: bool = True,
) -> Program:
    """Pick as `WeightedSamplingStrategy` describes. With `closes_gaps`, pick as if these were all the programs."""
    if rng.random() < brevity:
        return rng.choice(_find_shortest_for_their_score(programs))
    ranks = sorted({program.rank for program in programs})
    places = range(len(ranks)) if closes_gaps else ranks
    [rank] = rng.choices(ranks, [(place + 1) ** -pressure for place in places])
    tied = [program for program in programs if program.rank == rank]
    return min(tied, key=rank_and_length) if rng.random() < 0.7 else rng.choice(tied)


STRATEGIES: dict[str, type[SamplingStrategy]] = {
    "leader": LeaderSamplingStrategy,
    "weighted": WeightedSamplingStrategy,
    "linear": LinearSamplingStrategy,
    "random": RandomSamplingStrategy,
    "best": BestSamplingStrategy,
    "tournament": TournamentSamplingStrategy,
    "map_elites": MapElitesSamplingStrategy,
    "islands": IslandsSamplingStrategy,
}
