"""The bounded set of programs that parents are drawn from."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from evolve.database.overview import Niches
from evolve.database.strategies import SamplingStrategy, rank_and_length
from evolve.errors import InvalidConfigError
from evolve.program import TUNED, Attempt, Program, number_of
from evolve.ranking import Key, Metrics, Ranking, is_far, is_tie, merge_ties
from evolve.search.pareto import ParetoFront
from evolve.serialization import from_plain, to_plain

_OTHERS = 3
_FAILURES, _ATTEMPTS, _HISTORY = 3, 5, 30
_SPECIALISTS_KEPT, _SPECIALISTS_SHOWN = 20, 2
_TOP_RANKS = 12
_FINALISTS, _FINALISTS_OF_ONE_SCORE, _FINALISTS_TUNED_FROM_ONE = 6, 3, 2
_FROM_THE_FRONT = 0.5
_set_rank: Callable[[Program, int], None] = vars(Program)["rank"].__set__
"""Changes a frozen program's rank. A new score moves half of the ranks, and to copy those programs would be slow."""


class Population:
    """The programs that can become parents, with their ranks and their latest children."""

    def __init__(self, strategy: SamplingStrategy, ranking: Ranking, *, keeps_the_original: bool = True) -> None:
        """If `keeps_the_original` is false, the original is a parent only while there is no other."""
        self._keeps_the_original = keeps_the_original
        self._strategy = strategy
        self._ranking = ranking
        self._programs: dict[str, Program] = {}
        self._losses: dict[str, Key] = {}
        self._failures: dict[str, deque[Program]] = defaultdict(lambda: deque(maxlen=_FAILURES))
        self._attempts: dict[str, deque[Program]] = defaultdict(lambda: deque(maxlen=_ATTEMPTS))
        self._history: deque[Attempt] = deque(maxlen=_HISTORY)
        self._standings: list[Program] | None = None
        self._ranks: list[Key] | None = None
        """The losses that each rank stands for, or `None` while the ranks are out of date."""
        self._has_counted_wins = False
        self.front = ParetoFront(ranking)
        self.best_key: Key | None = None

    @property
    def standings(self) -> list[Program]:
        """The programs with one of the dozen best scores: the better first, and of equals the shorter."""
        if self._standings is None or not self._has_counted_wins:
            top = [program for program in self._rank_programs() if program.rank < _TOP_RANKS]
            self._standings = sorted(top, key=rank_and_length)
        return self._standings

    def leaders(self) -> list[Program]:
        """Return all the programs, best first."""
        return sorted(self._rank_programs(), key=rank_and_length)

    def get(self, id: str) -> Program | None:
        """Return the program with this id, if it is in the population."""
        return self._programs.get(id)

    def add(self, program: Program) -> None:
        """Add a program of any status. Only those that are `ok` can become parents."""
        if program.parents and program.parents[0] in self._programs and program.applied_by != TUNED:
            children = self._attempts if program.status == "ok" else self._failures
            children[program.parents[0]].append(program)
        if program.parents and program.applied_by != TUNED:
            self._history.append(Attempt(program, self._programs.get(program.parents[0])))
        if program.status == "ok":
            losses = self._ranking.losses(program.metrics)
            if not self._rank_newcomer(program, losses):
                self._forget_ranks()
            self._programs[program.id], self._losses[program.id] = program, losses
            key = self._ranking.key_of_losses(losses)
            self.best_key = min(self.best_key or key, key)
            self.front.add(program)
            if len(self._programs) > self._strategy.max_population + len(self.front):
                self._shrink()

    def update(self, program: Program) -> None:
        """Give a member its new metrics, or remove it if it has now failed."""
        if program.id not in self._programs:
            return
        for place, attempt in enumerate(list(self._history)):
            if attempt.program.id == program.id:
                self._history[place] = replace(attempt, program=program)
        if program.status == "ok":
            self._programs[program.id], self._losses[program.id] = program, self._ranking.losses(program.metrics)
        elif len(self._programs) > 1:
            self._retain(self._programs.keys() - {program.id})
        self._forget_ranks()
        self.best_key = min(self._ranking.key(each.metrics) for each in self._programs.values())
        self.front = ParetoFront(self._ranking, self._programs.values())

    def sample(self, number: int = 0) -> Program:
        """Choose the parent of candidate `number`."""
        strategy, programs = self._strategy, self._rank_programs()
        programs = programs if self._keeps_the_original else [each for each in programs if each.parents] or programs
        strategy.candidate_number = number
        if len(self.front) > 1 and strategy.allows_pareto_parents and strategy.rng.random() < _FROM_THE_FRONT:
            return self._programs[strategy.rng.choice(self.front.programs()).id]
        parent = strategy.sample(programs)
        if not isinstance(parent, Program) or parent.id not in self._programs:
            raise InvalidConfigError(
                f"{type(strategy).__name__}.sample() must return one of the programs that it is given, "
                f"but returned {parent!r:.100}."
            )
        return parent

    def others(self, parent: Program) -> tuple[Program, ...]:
        """Return a few programs to show beside a parent: one for each of the best scores, and then specialists."""
        mates = self._strategy.select_relatives(list(self._programs.values()))
        top = self.standings if len(mates) == len(self._programs) else sorted(mates, key=rank_and_length)
        best = [program for program in _first_of_each_score(top, 1) if program.id != parent.id][:_OTHERS]
        shown = {program.id for program in (parent, *best)}
        return (*best, *[each for each in _list_specialists(mates) if each.id not in shown][:_SPECIALISTS_SHOWN])

    def history(self) -> tuple[Attempt, ...]:
        """Return the latest candidates, oldest first."""
        return tuple(self._history)

    def niches(self) -> Niches | None:
        """Return the strategy's islands or cells with their best scores, for the page, if it has any."""
        niches = self._strategy.describe_niches(self._rank_programs()) if self._programs else None
        if niches is None:
            return None
        scores = {number_of(id): program.metrics[self._ranking.metric] for id, program in self._programs.items()}
        return replace(niches, scores=[scores[number] for number in niches.programs])

    def failures(self, parent: Program) -> tuple[Program, ...]:
        """Return the parent's latest children that failed or were rejected."""
        return tuple(self._failures.get(parent.id, ()))

    def attempts(self, parent: Program) -> tuple[Program, ...]:
        """Return the parent's latest children that were scored."""
        return tuple(self._attempts.get(parent.id, ()))

    def finalists(self, original: Program) -> list[Program]:
        """Return the best programs that beat the original, for the verdict.

        Programs with equal scores all count, since one may hold up where another does not.
        """
        top = _first_of_each_score(self._list_contenders(), _FINALISTS_OF_ONE_SCORE)
        return [program for program in top if self._ranking.beats(program.metrics, original.metrics)][:_FINALISTS]

    def could_contend(self, metrics: Metrics, original: Program) -> bool:
        """Tell whether a program with these metrics could lead, be a finalist, or be on the Pareto front."""
        ranking, finalists = self._ranking, self.finalists(original)
        if not ranking.beats(self.standings[0].metrics, metrics):
            return True
        if ranking.then and not any(ranking.covers(each.metrics, metrics) for each in self.front.programs()):
            return True
        is_crowded_out = len(finalists) == _FINALISTS and ranking.beats(finalists[-1].metrics, metrics)
        return ranking.beats(metrics, original.metrics) and not is_crowded_out

    def dump(self) -> dict[str, Any]:
        """Return the members and what is known of their children, for a checkpoint."""
        table: dict[int, tuple[int, Program]] = {}

        def place(program: Program) -> int:
            """Return the program's place in the table. It is stored once, since its rank is updated in place."""
            return table.setdefault(id(program), (len(table), program))[0]

        state = {
            "members": list(map(place, self._programs.values())),
            "failures": {parent: list(map(place, children)) for parent, children in self._failures.items()},
            "attempts": {parent: list(map(place, children)) for parent, children in self._attempts.items()},
            "history": [(place(each.program), each.parent and place(each.parent)) for each in self._history],
            "front": list(map(place, self.front)),
            "best": self.best_key,
        }
        return {**state, "programs": [to_plain(program) for _, program in table.values()]}

    def load(self, state: dict[str, Any]) -> None:
        """Take up the population of a checkpoint. This one must be empty."""
        table = [from_plain(Program, program) for program in state["programs"]]
        self._programs = {table[place].id: table[place] for place in state["members"]}
        self._losses = {id: self._ranking.losses(program.metrics) for id, program in self._programs.items()}
        for children, stored in ((self._failures, state["failures"]), (self._attempts, state["attempts"])):
            for parent, places in stored.items():
                children[parent].extend(table[place] for place in places)
        for child, parent in state["history"]:
            self._history.append(Attempt(table[child], None if parent is None else table[parent]))
        self.front = ParetoFront(self._ranking, (table[place] for place in state["front"]))
        self.best_key = self._ranking.key_of_losses(state["best"])
        self._forget_ranks()

    def _list_contenders(self) -> list[Program]:
        """Return the programs, best first, with only a few tuned versions of each, since tuning can overfit."""
        versions: Counter[str] = Counter()
        contenders = []
        for program in sorted(self._rank_programs(), key=rank_and_length):
            source = program.parents[0] if program.applied_by == TUNED else None
            versions[source or ""] += 1
            if source is None or versions[source] <= _FINALISTS_TUNED_FROM_ONE:
                contenders.append(program)
        return contenders

    def _rank_programs(self) -> list[Program]:
        """Update each program's rank if that is due, and return the programs, oldest first.

        Ranks are updated only when they are read, which keeps a resume quick.
        """
        if self._ranks is None:
            merged = _merge_losses(self._losses.values())  # They are in the order of the programs.
            self._ranks = sorted(set(merged))
            ranks = {losses: rank for rank, losses in enumerate(self._ranks)}
            for program, losses in zip(self._programs.values(), merged, strict=True):
                _set_rank(program, ranks[losses])
        if not self._has_counted_wins:
            self._has_counted_wins = True
            self._count_example_wins()
        return list(self._programs.values())

    def _rank_newcomer(self, program: Program, losses: Key) -> bool:
        """Rank a program that is about to join. Return false if all must be ranked anew, as rounding may decide."""
        ranks = self._ranks
        if ranks is None or len(losses) > 1:
            return False
        rank = bisect_left(ranks, losses)
        if losses not in ranks[rank : rank + 1]:
            if not all(is_far(losses[0], other) for (other,) in ranks[max(0, rank - 1) : rank + 1]):
                return False
            ranks.insert(rank, losses)
            for other in self._programs.values():
                if other.rank >= rank:
                    _set_rank(other, other.rank + 1)
        _set_rank(program, rank)
        if rank < _TOP_RANKS:
            self._standings = None
        if program.example_scores:
            self._has_counted_wins = False
        return True

    def _count_example_wins(self) -> None:
        """Credit each example on which the leader is beaten to the best-ranked of those that score best on it."""
        programs = sorted([each for each in self._programs.values() if each.example_scores], key=rank_and_length)
        wins, loss = Counter[str](), self._ranking.loss
        for name, score in programs[0].example_scores.items() if programs else ():
            best = min(programs, key=lambda each: loss(each.example_scores.get(name, score)))
            wins[best.id] += not is_tie(best.example_scores.get(name, score), score)
        for program in programs:
            object.__setattr__(program, "example_wins", wins[program.id])

    def _shrink(self) -> None:
        """Have the strategy choose which programs stay. The best, the specialists and the Pareto front always do."""
        kept = self._strategy.keep(self._rank_programs())
        if len(kept) >= self._strategy.max_population:
            kept = SamplingStrategy.keep(self._strategy, kept)
        contenders = self._list_contenders()[:_FINALISTS]
        spared = contenders if any(program.applied_by == TUNED for program in contenders) else contenders[:1]
        specialists = _list_specialists(self._rank_programs())[:_SPECIALISTS_KEPT]
        improvers = [program for program in self._programs.values() if program.solution_gain][-1:]
        self._retain({program.id for program in (*kept, *spared, *specialists, *improvers, *self.front.programs())})

    def _retain(self, staying: set[str]) -> None:
        for id in self._programs.keys() - staying:
            for records in (self._programs, self._losses, self._failures, self._attempts):
                records.pop(id, None)
        self._forget_ranks()

    def _forget_ranks(self) -> None:
        self._standings, self._ranks, self._has_counted_wins = None, None, False


def _merge_losses(losses: Iterable[Key]) -> list[Key]:
    """Return the same sets of losses, with one value for those that differ only by rounding."""
    columns = [map(merge_ties(column).__getitem__, column) for column in zip(*losses, strict=True)]
    return list(zip(*columns, strict=True))


def _list_specialists(programs: Sequence[Program]) -> list[Program]:
    """Return the programs that are the best on some example, those with the most such examples first."""
    return sorted((each for each in programs if each.example_wins), key=lambda each: -each.example_wins)


def _first_of_each_score(ordered: Sequence[Program], each: int) -> list[Program]:
    """Return at most `each` programs of every rank, in the same order."""
    ties: Counter[int] = Counter()
    top = []
    for program in ordered:
        ties[program.rank] += 1
        if ties[program.rank] <= each:
            top.append(program)
    return top
