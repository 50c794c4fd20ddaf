"""The Pareto front: the programs that no other equals or beats on every objective."""

import math
from collections.abc import Iterable, Iterator

from evolve.program import Program
from evolve.ranking import Key, Ranking

MOST_ON_THE_FRONT = 100


class ParetoFront:
    """The programs that no other equals or beats on every objective. With one objective it stays empty."""

    def __init__(self, ranking: Ranking, programs: Iterable[Program] = ()) -> None:
        self._ranking = ranking
        self._members: dict[Key, Program] = {}
        for program in programs:
            self.add(program)

    def programs(self) -> list[Program]:
        """Return the members, best first."""
        return [self._members[key] for key in sorted(self._members)]

    def __iter__(self) -> Iterator[Program]:
        """Yield the members in the order in which they joined."""
        return iter(self._members.values())

    def __len__(self) -> int:
        return len(self._members)

    def prefer(self, program: Program) -> None:
        """Let this program stand for its scores, in place of an equal one that came first."""
        key = self._ranking.key(program.metrics)
        self._members = {other: program if other == key else member for other, member in self._members.items()}

    def add(self, program: Program) -> None:
        """Add a program unless a member is as good on every objective, and drop the members that it covers."""
        key = self._ranking.key(program.metrics)
        if len(key) == 1 or any(_covers(other, key) for other in self._members):
            return
        self._members = {other: member for other, member in self._members.items() if not _covers(key, other)}
        self._members[key] = program
        if len(self._members) > MOST_ON_THE_FRONT:
            del self._members[_most_crowded(list(self._members))]


def _covers(one: Key, other: Key) -> bool:
    """Tell whether `one` is at least as good as `other` on every objective."""
    return all(mine <= theirs for mine, theirs in zip(one, other, strict=True))


def _most_crowded(keys: list[Key]) -> Key:
    """Return the member with the least crowding distance, as in NSGA-II. Each objective's extremes are spared."""
    room = dict.fromkeys(keys, 0.0)
    for axis in range(len(keys[0])):
        line = sorted(keys, key=lambda key: (key[axis], key))
        room[line[0]] = room[line[-1]] = math.inf
        for before, key, after in zip(line, line[1:], line[2:], strict=False):
            room[key] += (after[axis] - before[axis]) / (line[-1][axis] - line[0][axis] or 1)
    return min(keys, key=room.__getitem__)
