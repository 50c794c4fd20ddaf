"""The built-in proposer, which makes small random changes to the targets and avoids repeating a proposal."""

import random
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from evolve.errors import InvalidConfigError, RejectedError
from evolve.program import Program
from evolve.proposers.base import Proposal, ProposalRequest, Proposer
from evolve.proposers.builtin.expression import Edit, shorten_idea
from evolve.proposers.builtin.mutations import PythonMutator, TextMutator

if TYPE_CHECKING:
    from evolve.proposers.builtin.formulas.mutator import FormulaMutator

_EXTRA_EDIT_CHANCE = 0.3
"""The chance of each further edit in one proposal. Some gains need two changes that do not help alone."""
_CROSSOVER_CHANCE = 0.3
_ATTEMPTS = 12
_MAX_REMEMBERED = 20_000
_MAX_CACHED_LENGTH = 100_000
"""The characters of source whose mutators are cached. A mutator takes a few hundred bytes for each character."""


class BuiltinProposer(Proposer):
    """Mutates the expressions in the targets, without a model and without running them.

    A formula whose inputs were sampled goes to `FormulaMutator`, which knows how each change affects its values. All
    other code is mutated blindly. This proposer cannot invent an algorithm, and in a target that is not Python it
    changes only numbers.
    """

    wants_samples = True

    def __init__(self) -> None:
        self._mutators: OrderedDict[tuple[str, str], PythonMutator | TextMutator] = OrderedDict()
        self._cached_length = 0
        self._proposed: OrderedDict[int, None] = OrderedDict()
        self._formula_mutator: FormulaMutator | None = None

    def study(self, samples: str) -> None:
        """Read the recorded samples, so that formulas can be mutated with their values known."""
        if "columns" in samples:
            from evolve.proposers.builtin.formulas.mutator import FormulaMutator

            self._formula_mutator = FormulaMutator(samples, self._get_python_mutator)
            self._mutators.clear()
            self._cached_length = 0

    def review_winner(self, original: Program, winner: Program) -> tuple[str, ...]:
        """Warn if the winner reads a field that the original does not, since that field may hold the answer."""
        fields = {
            name: None
            for id, text in winner.targets.items()
            for names in self._list_numeric_inputs(id).values()
            for name in names
            if name in text and ("." in name or "[" in name) and name not in original.targets[id].replace('"', "'")
        }
        if not fields:
            return ()
        return (
            f"The winner reads {', '.join(fields)}, which the original does not. Check that this is not the answer.",
        )

    def learn(self, program: Program, parent: Program | None, *, best: bool) -> None:
        """Record the result of a candidate, to guide later changes to the same formula."""
        if self._formula_mutator:
            self._formula_mutator.learn(program, parent)

    def dump_learned(self) -> object:
        """Return nothing to keep, since `learn` ignores the candidates from before a resume."""
        return {}

    async def propose(self, request: ProposalRequest) -> Proposal:
        """Return a mutated version of the parent.

        Raises `InvalidConfigError` if the original has nothing to change, and `RejectedError` if a later parent has
        nothing to change or no mutation changed it.
        """
        parent = request.parent.targets
        kinds = {target.id: target.kind for target in request.project.targets}
        targets = {
            id: found for id, kind in kinds.items() if (found := self._get_mutator(id, parent[id], kind == "text"))
        }
        if not targets:
            if request.parent.parents:
                raise RejectedError("The parent holds no number or arithmetic to change.")
            raise InvalidConfigError(
                f"The built-in proposer finds no number or arithmetic to change in {', '.join(parent)}."
                "\nUse a model: set OPENROUTER_API_KEY, or point api_base at a local server."
            )
        self._remember(parent)
        if self._formula_mutator and (
            formula_proposal := self._formula_mutator.propose(request, sum(map(len, targets.values())))
        ):
            return formula_proposal
        proposal = None
        for _ in range(_ATTEMPTS):
            if attempt := self._mutate(request, targets):
                code, idea = attempt
                proposal = Proposal(code=code, idea=idea)
                if self._remember({**parent, **code}):
                    break
        if proposal is None:
            raise RejectedError("No mutation that was tried changed the parent.")
        return proposal

    def _mutate(
        self, request: ProposalRequest, targets: Mapping[str, PythonMutator | TextMutator]
    ) -> tuple[dict[str, str], str] | None:
        """Make a few blind edits. Return the changed targets and a description, or `None` if nothing changed."""
        rng = request.rng
        parent = request.parent.targets
        edits: list[tuple[str, Edit]] = []
        for _ in range(_draw_edit_count(rng)):
            id = rng.choices(list(targets), [len(target) ** 0.5 for target in targets.values()])[0]
            edit = self._draw_edit(id, targets[id], request)
            if edit and not any(id == other and edit.overlaps(earlier) for other, earlier in edits):
                edits.append((id, edit))
        code = dict(parent)
        for id, edit in sorted(edits, key=lambda entry: -entry[1].start):
            code[id] = edit.apply(code[id])
        changed = {id: text for id, text in code.items() if text != parent[id]}
        return (changed, "; ".join(shorten_idea(edit.idea) for _, edit in edits)) if changed else None

    def _draw_edit(self, id: str, target: PythonMutator | TextMutator, request: ProposalRequest) -> Edit | None:
        """Draw one edit to a target, sometimes with parts of another good program."""
        rng = request.rng
        if isinstance(target, PythonMutator) and request.others and rng.random() < _CROSSOVER_CHANCE:
            return target.mutate(rng, self._get_python_mutator(id, rng.choice(request.others).targets[id]).parts)
        return target.mutate(rng)

    def _get_python_mutator(self, id: str, text: str) -> PythonMutator:
        found = self._get_mutator(id, text, False)
        assert isinstance(found, PythonMutator)
        return found

    def _get_mutator(self, id: str, text: str, as_text: bool) -> PythonMutator | TextMutator:
        """Return the mutator for one version of a target. It is cached, since a good program is a parent many times."""
        key = id, text
        if key in self._mutators:
            self._mutators.move_to_end(key)
            return self._mutators[key]
        try:
            found = TextMutator(text) if as_text else PythonMutator(text, self._list_numeric_inputs(id))
        except RecursionError:
            raise InvalidConfigError(
                f"An expression in {id} is nested too deeply for the built-in proposer. Split it, or use a model."
            ) from None
        while self._cached_length > _MAX_CACHED_LENGTH:
            (_, oldest), _ = self._mutators.popitem(last=False)
            self._cached_length -= len(oldest)
        self._mutators[key] = found
        self._cached_length += len(text)
        return found

    def _list_numeric_inputs(self, id: str) -> dict[str, list[str]]:
        return self._formula_mutator.list_numeric_inputs(id) if self._formula_mutator else {}

    def _remember(self, targets: Mapping[str, str]) -> bool:
        """Remember a program, and return whether it is new. Proposing it again would waste an iteration."""
        key = hash(tuple(targets.values()))
        if key in self._proposed:
            return False
        self._proposed[key] = None
        if len(self._proposed) > _MAX_REMEMBERED:
            self._proposed.popitem(last=False)
        return True


def _draw_edit_count(rng: random.Random) -> int:
    count = 1
    while rng.random() < _EXTRA_EDIT_CHANCE:
        count += 1
    return count
