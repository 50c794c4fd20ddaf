"""Arrays, series and frames like those that a target has been given: the same types and columns, other values."""

import math
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hypothesis import strategies as st

_MOST_VALUES = 200
_NARROW_TYPES = ("uint8", "int16", "float32")


def tables_like(group: list[Any], like: Callable[..., st.SearchStrategy[Any]]) -> st.SearchStrategy[Any]:
    takes_any_type = {"i", "f"} <= {each.dtype.kind for each in group if not hasattr(each, "index")}

    @st.composite
    def tables(draw: st.DrawFn) -> Any:
        model = draw(st.sampled_from(group))
        if takes_any_type and draw(st.booleans()):
            model = model.astype(draw(st.sampled_from(_NARROW_TYPES)))

        def values(column: Any, count: int) -> list[Any]:
            pool = _pool(column)
            has_gaps = hasattr(column, "index") and column.dtype.kind == "f" and draw(st.booleans())
            cells = like(pool) | st.just(math.nan) if has_gaps else like(pool)
            return draw(st.lists(cells, min_size=count, max_size=count)) if pool else []

        rows, across = draw(st.integers(0, 7)), draw(st.none() | st.integers(1, 4))
        with suppress(Exception):
            made = filled(model, rows, across, values)
            if hasattr(made, "index") and draw(st.booleans()):  # As a frame is after a filter or a sort.
                made.index = draw(st.permutations(range(1, rows + 1)))
            return made
        return model

    return tables()


def grown(model: Any, rows: int, rng: random.Random, cell: Callable[[Any], Any]) -> Any:
    def values(column: Any, count: int) -> list[Any]:
        return [cell(each) for each in rng.choices(_pool(column), k=count)]

    is_square = model.ndim > 1 and model.shape[0] == model.shape[1] and not hasattr(model, "index")
    return filled(model, min(rows, math.isqrt(rows) * 3) if is_square else rows, None, values)


def filled(model: Any, rows: int, across: int | None, values: Callable[[Any, int], list[Any]]) -> Any:
    """`values` gives so many for a column of the model."""
    numpy = sys.modules["numpy"]

    def array(column: Any, shape: tuple[int, ...]) -> Any:
        cells = values(column, math.prod(shape))
        if column.dtype.kind in "iu" and isinstance(column.dtype, numpy.dtype):
            bounds = numpy.iinfo(column.dtype)  # Sums that overflow wrap round in an order that nobody relies on.
            cells = [max(bounds.min, -(2**24), min(bounds.max, 2**24, each)) for each in cells]
        if hasattr(column, "index"):
            return sys.modules["pandas"].Series(cells, dtype=column.dtype, name=column.name)
        return numpy.array(cells, column.dtype).reshape(shape)

    if hasattr(model, "columns"):
        return type(model)({name: array(column, (rows,)) for name, column in model.items()})
    rest = [across or (rows if size == model.shape[0] else size) for size in model.shape[1:]]
    return array(model, (rows, *rest))


def _pool(column: Any) -> list[Any]:
    pool: list[Any] = (column if hasattr(column, "index") else column.ravel())[:_MOST_VALUES].tolist()
    return pool
