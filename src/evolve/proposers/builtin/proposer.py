"""The built-in proposer: it picks targets, changes them a little, and avoids what it has proposed before."""

import random
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from evolve.errors import InvalidConfigError, RejectedError
from evolve.program import Program
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.builtin.expression import Edit, shorten
from evolve.proposers.builtin.mutations import PythonMutator
from evolve.proposers.builtin.numbers import TextMutator
from evolve.proposers.builtin.yardstick import Yardstick

if TYPE_CHECKING:
    from evolve.proposers.builtin.formulas.breeder import Breeder

_ANOTHER_EDIT = 0.3
"""The chance of each further edit in one proposal. Some gains need two changes, neither of which pays alone."""
_BORROW = 0.3
_ATTEMPTS = 12
_REMEMBERED = 20_000
_SURVEYED_LENGTH = 100_000
"""Characters of source whose surveys are kept. A survey takes a few hundred bytes for each."""


class BuiltinProposer(Proposer):
    """Mutates the targets' expressions, with no model and without running them.

    A formula whose inputs were sampled is bred by `formulas`, which knows what each change does to its values. The
    rest is mutated blindly. It cannot invent an algorithm, and in a target that is not Python it changes numbers only.
    """

    wants_samples = True

    def __init__(self) -> None:
        self._surveyed: OrderedDict[tuple[str, str], PythonMutator | TextMutator] = OrderedDict()
        self._surveyed_length = 0
        self._proposed: OrderedDict[int, None] = OrderedDict()
        self._breeder: Breeder | None = None
        self._yardstick = Yardstick()

    def study(self, samples: str) -> None:
        if "columns" in samples:
            from evolve.proposers.builtin.formulas.breeder import Breeder

            self._breeder = Breeder(samples, self._read_python, self._yardstick)
            self._surveyed.clear()
            self._surveyed_length = 0

    def review_winner(self, original: Program, winner: Program) -> tuple[str, ...]:
        fields = {
            name: None
            for id, text in winner.targets.items()
            for names in (self._breeder.observed(id) if self._breeder else {}).values()
            for name in names
            if name in text and ("." in name or "[" in name) and name not in original.targets[id].replace('"', "'")
        }
        doubt = f"The winner reads {', '.join(fields)}, which the original does not. Check that this is not the answer."
        return (doubt,) if fields else ()

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        if program.status == "ok":
            self._yardstick.learn(program.metrics, parent.metrics if parent else {}, best=best)
        if self._breeder:
            self._breeder.learn(program, parent)

    async def propose(self, request: ProposalRequest) -> Proposal:
        parent = request.parent.targets
        kinds = {target.id: target.kind for target in request.project.targets}
        targets = {id: found for id, kind in kinds.items() if (found := self._read(id, parent[id], kind == "text"))}
        if not targets:
            if request.parent.parents:
                raise RejectedError("The parent holds no number or arithmetic to change.")
            raise InvalidConfigError(
                f"The built-in proposer finds no number or arithmetic to change in {', '.join(parent)}."
                "\nUse a model: set OPENROUTER_API_KEY, or point api_base at a local server."
            )
        self._is_new(parent)
        if self._breeder and (bred := self._breeder.propose(request, sum(map(len, targets.values())))):
            return bred
        proposal = None
        for _ in range(_ATTEMPTS):
            if attempt := self._vary(request, targets):
                code, idea = attempt
                proposal = Proposal(code=code, idea=idea)
                if self._is_new({**parent, **code}):
                    break
        if proposal is None:
            raise RejectedError("No mutation that was tried changed the parent.")
        return proposal

    def _vary(
        self, request: ProposalRequest, targets: Mapping[str, PythonMutator | TextMutator]
    ) -> tuple[dict[str, str], str] | None:
        """The targets that a few edits changed, and the idea."""
        rng, parent = request.rng, request.parent.targets
        edits: list[tuple[str, Edit]] = []
        for _ in range(_count(rng)):
            id = rng.choices(list(targets), [len(target) ** 0.5 for target in targets.values()])[0]
            edit = self._edit(id, targets[id], request)
            if edit and not any(id == other and edit.overlaps(earlier) for other, earlier in edits):
                edits.append((id, edit))
        code = dict(parent)
        for id, edit in sorted(edits, key=lambda entry: -entry[1].start):
            code[id] = edit.apply(code[id])
        changed = {id: text for id, text in code.items() if text != parent[id]}
        return (changed, "; ".join(shorten(edit.idea) for _, edit in edits)) if changed else None

    def _edit(self, id: str, target: PythonMutator | TextMutator, request: ProposalRequest) -> Edit | None:
        rng = request.rng
        if isinstance(target, PythonMutator) and request.others and rng.random() < _BORROW:
            return target.mutate(rng, self._read_python(id, rng.choice(request.others).targets[id]).parts)
        return target.mutate(rng)

    def _read_python(self, id: str, text: str) -> PythonMutator:
        found = self._read(id, text, False)
        assert isinstance(found, PythonMutator)
        return found

    def _read(self, id: str, text: str, as_text: bool) -> PythonMutator | TextMutator:
        """Survey a target, or recall it: a good program is a parent many times."""
        key = id, text
        if key in self._surveyed:
            self._surveyed.move_to_end(key)
            return self._surveyed[key]
        try:
            found = (
                TextMutator(text)
                if as_text
                else PythonMutator(text, self._breeder.observed(id) if self._breeder else {})
            )
        except RecursionError:
            raise InvalidConfigError(
                f"An expression in {id} is nested too deeply for the built-in proposer. Split it, or use a model."
            ) from None
        while self._surveyed_length > _SURVEYED_LENGTH:
            (_, oldest), _ = self._surveyed.popitem(last=False)
            self._surveyed_length -= len(oldest)
        self._surveyed[key] = found
        self._surveyed_length += len(text)
        return found

    def _is_new(self, targets: Mapping[str, str]) -> bool:
        """Remember a program. A repeat would cost an iteration and bring nothing."""
        key = hash(tuple(targets.values()))
        if key in self._proposed:
            return False
        self._proposed[key] = None
        if len(self._proposed) > _REMEMBERED:
            self._proposed.popitem(last=False)
        return True


def _count(rng: random.Random) -> int:
    count = 1
    while rng.random() < _ANOTHER_EDIT:
        count += 1
    return count
