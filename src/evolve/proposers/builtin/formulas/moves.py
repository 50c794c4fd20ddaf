"""Makes random changes to a formula. New constants are sized from the samples, so that each has a real effect."""

import random
from collections.abc import Callable, Sequence

from evolve.proposers.builtin.formulas.samples import TermLibrary
from evolve.proposers.builtin.formulas.terms import (
    COMPARISONS,
    ONE,
    InvalidTermError,
    Term,
    TermPath,
    build,
    graft,
    make_constant,
    scale,
)
from evolve.proposers.builtin.numbers import nudge, round_to_digits

_BINARY_OPERATIONS = ("+", "-", "*", "/", "min", "max")
_OPPOSITES = {"<": ">", "<=": ">", ">": "<", ">=": "<"}

_Places = list[tuple[TermPath, Term]]


class MoveSampler:
    """Draws random changes to a formula. `donors` are the versions of that formula in other good programs."""

    def __init__(self, library: TermLibrary, donors: Sequence[Term], rng: random.Random) -> None:
        self._library = library
        self._donors = donors
        self._rng = rng
        self._places: dict[Term, _Places] = {}

    def vary(self, root: Term, room: int) -> tuple[Term, str]:
        """Make one random move, and return the new formula with a description of the move.

        The less `room` the formula has to grow, the rarer are the moves that add to it. Raises `InvalidTermError` if
        the move that was drawn gives no valid term.
        """
        growth = min(1, max(0.1, room / 5))
        places = self._list_places(root)
        numbers = [place for place in places if place[1].number is not None]
        inner = [place for place in places if place[1].operands]
        values = [place for place in places if not place[1].is_boolean and place[1].number is None] or places[:1]
        contrasts = [place for place in places if place[1].operation in ("-", "/")]
        bases = values + values[:1] * (1 + len(values) // 3)
        # Each option is a weight, the places where the move applies, the move, and its description.
        options: list[tuple[float, _Places, Callable[[Term], Term], str]] = [
            (min(4, 1.3 * len(numbers)), numbers, self._tune_number, "tune a number"),
            (7 * growth, values, self._add_input, "bring in an input"),
            (0.7 if contrasts else 0, contrasts, self._swap_difference_and_ratio, "trade a difference and a ratio"),
            (2 * growth, bases, self._add_term, "add a term"),
            (1.5 * growth, bases, self._add_factor, "add a factor"),
            (2 * growth, bases, self._transform, "pass a part through a function"),
            (0.7 * growth, bases, self._add_bound, "bound a part"),
            (3.5 * growth, bases, self._add_step, "add a step"),
            (1 * growth, bases, self._add_condition, "add a condition"),
            (2, places, self._replace, "replace a part"),
            (1.2 if self._donors else 0, values, self._cross_over, "take a part from another program"),
            (0.8 if inner else 0, inner, self._change_operation, "change an operation"),
            (min(2, 0.3 * len(inner)), inner, self._prune, "simplify"),
        ]
        [(_, choices, move, idea)] = self._rng.choices(options, [option[0] for option in options])
        path, part = self._rng.choice(choices)
        return graft(root, path, move(part)), idea

    def _tune_number(self, part: Term) -> Term:
        assert part.number is not None
        integer = isinstance(part.number, int) and self._rng.random() < (0.3 if abs(part.number) < 4 else 0.9)
        if self._rng.random() < 0.3:
            return make_constant(nudge(part.number if integer else float(part.number), self._rng))
        start = part.number or 0.5
        moved = start * 2 ** self._rng.gauss(0, self._rng.choice((0.15, 0.5, 1.2)))
        return make_constant(round(moved) if integer else round_to_digits(moved, 2))

    def _add_input(self, base: Term) -> Term:
        """Combine a term with one input. Such moves are few, and are the likeliest steps to a simple rule."""
        term = self._rng.choice(self._library.inputs)
        if self._flip_coin(0.55):
            return self._multiply_or_divide(base, term)
        is_similar_size = 0.2 < term.magnitude / base.magnitude < 5
        term = term if is_similar_size and self._flip_coin(0.7) else self._match_spread(term, base, -0.5, 0.2)
        return build(self._rng.choice(("+", "+", "+", "-", "-", "-", "min", "max")), base, term)

    def _swap_difference_and_ratio(self, part: Term) -> Term:
        """Turn a difference into a ratio, or a ratio into a difference.

        Both weigh gains against costs, but no series of small moves leads from one to the other.
        """
        gains, costs = part.operands
        if part.operation == "/":
            return build("-", gains, self._match_spread(costs, gains, -0.3, 0.3))
        while gains.operation == "-":
            gains, costs = gains.operands[0], build("+", gains.operands[1], costs)
        return build("/", gains, self._make_positive(costs))

    def _add_term(self, base: Term) -> Term:
        term = self._draw_term()
        return build(
            self._rng.choice("+-"), base, term if self._flip_coin(0.3) else self._match_spread(term, base, -1.3, 0.5)
        )

    def _add_factor(self, base: Term) -> Term:
        term = self._draw_term()
        if self._flip_coin(0.15):
            return build("*", base, self._make_exponential(term))
        if self._flip_coin(0.25):
            term = build("+", term, self._draw_offset(term))
        return self._multiply_or_divide(base, term)

    def _multiply_or_divide(self, base: Term, term: Term) -> Term:
        product = build("*", base, term) if self._flip_coin(0.5) else build("/", base, self._make_positive(term))
        return self._match_magnitude(product, base)

    def _transform(self, base: Term) -> Term:
        """Scale a term, or pass it through a function and keep its magnitude."""
        if self._flip_coin(0.2):
            return scale(round_to_digits(10 ** self._rng.uniform(-1, 1), 2), base)
        return self._match_magnitude(self._apply_function(base), base)

    def _apply_function(self, base: Term) -> Term:
        """Pass a term through a random function, guarding it where the function would be undefined."""
        match self._rng.randrange(10):
            case 0:
                return build("negative", base)
            case 1:
                return build("**", base, make_constant(2))
            case 2:
                return build("sqrt", base if base.values.min() >= 0 else self._make_positive(base))
            case 3:
                return build("log", self._make_positive(base))
            case 4:
                return self._make_exponential(base)
            case 5:
                return build("/", self._rng.choice((ONE, self._draw_size(base, 0, 1))), self._make_positive(base))
            case 6:
                return build("abs", build("-", base, self._draw_level(base)))
            case 7:
                return build(self._rng.choice("++-"), base, self._draw_offset(base))
            case 8:
                return build("**", base, make_constant(self._rng.choice((0.3, 0.7, 1.3, 1.5, 3))))
        return self._rng.choice((build("abs", base), build("max", base, make_constant(0))))

    def _add_bound(self, base: Term) -> Term:
        """Take the minimum or maximum of a term and a level or another term."""
        other = self._draw_level(base) if self._flip_coin(0.5) else self._draw_term()
        if other.number is None and self._flip_coin(0.4):
            other = self._match_spread(other, base, -0.5, 0.5)
        return build(self._rng.choice(("min", "max")), base, other)

    def _add_step(self, base: Term) -> Term:
        """Add or subtract an amount wherever a random condition holds."""
        height = (
            self._draw_size(base, -1, 1.3)
            if self._flip_coin(0.75)
            else self._match_spread(self._draw_term(), base, -0.5, 1)
        )
        return build(self._rng.choice("+-"), base, build("*", height, self._draw_condition(base)))

    def _add_condition(self, base: Term) -> Term:
        """Keep a term where a random condition holds, and use another value elsewhere."""
        condition = self._draw_condition(base)
        match self._rng.randrange(5):
            case 0:
                return build("*", base, condition)
            case 1:
                other = self._draw_level(base) if self._flip_coin(0.5) else build("negative", base)
            case 2:
                other = self._match_spread(self._draw_term(), base, -0.5, 0.5)
            case _:
                other = self._draw_term()
        return build("where", condition, base, other)

    def _replace(self, part: Term) -> Term:
        """Draw a replacement for a term. A condition is replaced by a condition."""
        if part.is_boolean:
            return self._draw_condition(self._draw_compared_term())
        if self._flip_coin(0.1):
            return self._draw_level(part)
        return self._draw_term() if self._flip_coin(0.75) else self._match_spread(self._draw_term(), part, -0.3, 0.3)

    def _cross_over(self, part: Term) -> Term:
        """Replace a term with a part of a donor, or combine the two."""
        donated = self._draw_part(self._rng.choice(self._donors))
        return donated if self._flip_coin(0.6) else build(self._rng.choice(_BINARY_OPERATIONS[:4]), part, donated)

    def _change_operation(self, part: Term) -> Term:
        if part.operation in COMPARISONS:
            return build(_OPPOSITES.get(part.operation, "<"), *part.operands)
        if len(part.operands) == 1:
            return self._transform(part.operands[0])
        first, second = self._rng.sample(part.operands[-2:], 2)
        if part.operation == "where":
            return build("where", part.operands[0], first, second)
        if first.is_boolean or second.is_boolean:
            raise InvalidTermError
        return build(self._rng.choice(_BINARY_OPERATIONS), first, second)

    def _prune(self, part: Term) -> Term:
        """Replace an operation with one of its operands, preferring large ones."""
        if part.is_boolean:
            raise InvalidTermError
        kept = [operand for operand in part.operands if not operand.is_boolean] or [ONE]
        return self._rng.choices(kept, [operand.size for operand in kept])[0]

    def _draw_condition(self, base: Term) -> Term:
        """Draw a boolean input, or a comparison with a level, with a band between two levels, or with a term."""
        if self._library.booleans and self._flip_coin(0.4):
            return self._rng.choice(self._library.booleans)
        tested = base if base.size <= 4 and self._flip_coin(0.4) else self._draw_compared_term()
        symbol = self._rng.choice("<>")
        match self._rng.randrange(5):
            case 0:
                return build(symbol, tested, self._draw_term())
            case 1 | 2:
                one, other = float(self._draw_level(tested).values), float(self._draw_level(tested).values)
                middle, reach = (
                    make_constant(round_to_digits(each / 2, 2)) for each in (one + other, abs(one - other))
                )
                return build(symbol, build("abs", build("-", tested, middle)), reach)
        return build(symbol, tested, self._draw_level(tested))

    def _draw_compared_term(self) -> Term:
        """Draw the term that a condition tests, which is usually an input, or the difference or ratio of two."""
        margins = [term for term in self._library.pairs if term.operation in ("-", "/")]
        return self._rng.choice(margins) if margins and self._flip_coin(0.4) else self._draw_term()

    def _draw_term(self) -> Term:
        """Draw a small term from the library, or sometimes from a donor."""
        if self._donors and self._flip_coin(0.2):
            part = self._draw_part(self._rng.choice(self._donors))
            if part.size <= 7:
                return part
        return self._library.draw(self._rng)

    def _draw_part(self, root: Term) -> Term:
        """Draw a part of a formula that is neither a constant nor a condition."""
        parts = [part for _, part in self._list_places(root) if not part.is_boolean and part.number is None]
        return self._rng.choice(parts or self._library.inputs)

    def _draw_level(self, term: Term) -> Term:
        """Draw one of a term's values as a constant, often from near an end of their range."""
        values = term.values.flat
        if self._flip_coin(0.2) and term.values.min() < 0 < term.values.max():
            return make_constant(0)
        drawn = [values[self._rng.randrange(len(values))] for _ in range(self._rng.choice((1, 1, 3, 10)))]
        return make_constant(round_to_digits(self._rng.choice((min, max))(drawn), 2))

    def _draw_offset(self, term: Term) -> Term:
        """Draw a positive constant of a suitable size to add to a term."""
        return ONE if self._flip_coin(0.25) else self._draw_size(term, -1.3, 0.5)

    def _make_positive(self, term: Term) -> Term:
        """Return the term, changed if necessary so that it is above zero on all the samples."""
        if (lowest := term.values.min()) > 0:
            return term
        if lowest < 0 and self._flip_coin(0.5):
            return build("max", term, self._draw_offset(term))
        return build("+", build("abs", term), self._draw_offset(term))

    def _make_exponential(self, term: Term) -> Term:
        """Return the exponential of the term times a rate that suits its spread."""
        rate = 1 if self._flip_coin(0.25) else round_to_digits(10 ** self._rng.uniform(-0.8, 0.4) / term.spread, 2)
        return build("exp", scale(self._rng.choice((-rate, -rate, rate)), term))

    def _draw_size(self, term: Term, low: float, high: float) -> Term:
        """Draw a constant that is the term's spread times ten to a power between `low` and `high`."""
        return make_constant(round_to_digits(term.spread * 10 ** self._rng.uniform(low, high), 2))

    def _match_spread(self, term: Term, base: Term, low: float, high: float) -> Term:
        """Scale a term so that its spread is that of `base` times ten to a power between `low` and `high`."""
        return scale(round_to_digits(base.spread / term.spread * 10 ** self._rng.uniform(low, high), 2), term)

    def _match_magnitude(self, term: Term, old: Term) -> Term:
        """Scale a term, most of the time, to the magnitude of the `old` part that it replaces.

        This keeps its balance with the rest of the formula.
        """
        ratio = old.magnitude / term.magnitude
        is_whole_formula = old in self._places
        return (
            term
            if is_whole_formula or 0.5 < ratio < 2 or self._flip_coin(0.25)
            else scale(round_to_digits(ratio, 2), term)
        )

    def _list_places(self, root: Term) -> _Places:
        """Return every term within a formula, with its path."""
        if root not in self._places:
            self._places[root] = list(root.walk())
        return self._places[root]

    def _flip_coin(self, probability: float) -> bool:
        """Return `True` with this probability."""
        return self._rng.random() < probability
