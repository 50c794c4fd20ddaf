"""How much the scores of each program vary, as its own runs show."""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from statistics import stdev

from evolve.program import Program
from evolve.ranking import Metrics, Ranking
from evolve.search import statistics
from evolve.search.comparison import losses_of

ENOUGH_RUNS = 4
"""After this many runs, a program's own scores say how noisy it is."""
SLOW_SECONDS = 5
"""A program that takes longer is run again only for a difference that matters."""
NEGLIGIBLE = 0.03
"""The share of a slow program's gain below which a difference does not matter."""
_COARSE_DECIMALS, _COARSE_DENOMINATOR = 6, 10_000
_CHANCE = re.compile(
    r"random|\brand|rng|seed|shuffle|sample\(|choices?\(|rvs\(|uuid|time\(|perf_counter|monotonic|::now\(|thread"
    r"|sklearn|torch|tensorflow|xgboost|lightgbm|kmeans|differential_evolution|anneal|basinhopping",
    re.IGNORECASE,
)
"""Random numbers, clocks, threads, and the common libraries and solvers that draw random numbers by default."""


class Noise:
    """Holds all runs of the programs that were run more than once."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self.runs: dict[str, list[Metrics]] = {}
        self.noisy: set[str] = set()
        """The objectives on which some program has scored two ways, by more than rounding."""
        self.widest: dict[str, float] = {}
        """For each objective, the widest range of one candidate's scores."""

    def add(self, program: Program, metrics: Metrics) -> None:
        """Record one more run of a program."""
        self.runs.setdefault(program.id, [program.metrics]).append(metrics)
        for objective in self._ranking.objectives:
            if width := self.measure_range(program, objective):
                self.noisy.add(objective.metric)
                if program.parents:
                    self.widest[objective.metric] = max(width, self.widest.get(objective.metric, 0))

    def list_runs(self, program: Program) -> list[Metrics]:
        """Return the metrics of each of a program's runs."""
        return self.runs.get(program.id) or [program.metrics]

    def measure_range(self, program: Program, objective: Ranking) -> float:
        """Return the distance between a program's best and worst score."""
        losses = losses_of(objective, self.list_runs(program))
        return max(losses) - min(losses) if statistics.varies(losses) else 0.0

    def measure_spread(self, program: Program, objective: Ranking) -> float:
        """Return the standard deviation of a program's scores."""
        losses = losses_of(objective, self.list_runs(program))
        return stdev(map(float, losses)) if statistics.varies(losses) else 0.0

    def estimate_spread(self, program: Program, objective: Ranking, peers: Iterable[Program]) -> float:
        """Return the standard deviation to expect. With few runs, a program is as noisy as the noisiest peer."""
        count, own = len(self.list_runs(program)), self.measure_spread(program, objective)
        is_repeated_exactly = count > 1 and not own and not is_coarse(program.metrics[objective.metric])
        if count >= ENOUGH_RUNS or is_repeated_exactly or objective.metric not in self.noisy:
            return own
        spreads = [own, *(self.measure_spread(each, objective) for each in peers if each.id in self.runs)]
        return max(spreads) or self.widest.get(objective.metric, 0.0)


def uses_chance(program: Program) -> bool:
    """Tell whether a program's code suggests that it may give another result on another run."""
    return bool(_CHANCE.search(program.code))


def is_coarse(score: float) -> bool:
    """Tell whether a score is a short number or a simple fraction, which chance may well give twice."""
    near = round(score, _COARSE_DECIMALS), float(Fraction(score).limit_denominator(_COARSE_DENOMINATOR))
    return any(math.isclose(each, score, rel_tol=1e-14) for each in near)
