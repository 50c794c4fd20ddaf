"""Generates arrays, series and data frames with the types and columns of known ones, and with new values."""

import math
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hypothesis import strategies as st

_MAX_VALUES = 200
_NARROW_TYPES = ("uint8", "int16", "float32")


def build_table_strategy(group: list[Any], like: Callable[..., st.SearchStrategy[Any]]) -> st.SearchStrategy[Any]:
    """Return a strategy for arrays or frames that resemble those in `group`. `like` builds a strategy for cells."""
    takes_any_type = {"i", "f"} <= {each.dtype.kind for each in group if not hasattr(each, "index")}

    @st.composite
    def tables(draw: st.DrawFn) -> Any:
        template = draw(st.sampled_from(group))
        if takes_any_type and draw(st.booleans()):
            template = template.astype(draw(st.sampled_from(_NARROW_TYPES)))

        def values(column: Any, count: int) -> list[Any]:
            pool = _sample_column(column)
            has_gaps = hasattr(column, "index") and column.dtype.kind == "f" and draw(st.booleans())
            cells = like(pool) | st.just(math.nan) if has_gaps else like(pool)
            return draw(st.lists(cells, min_size=count, max_size=count)) if pool else []

        rows, width = draw(st.integers(0, 7)), draw(st.none() | st.integers(1, 4))
        with suppress(Exception):
            made = fill_table(template, rows, width, values)
            if hasattr(made, "index") and draw(st.booleans()):  # As a frame is after a filter or a sort.
                made.index = draw(st.permutations(range(1, rows + 1)))
            return made
        return template

    return tables()


def resize_table(template: Any, rows: int, rng: random.Random, vary_cell: Callable[[Any], Any]) -> Any:
    """Return an array or frame like `template` with about this many rows, passing each cell through `vary_cell`."""

    def values(column: Any, count: int) -> list[Any]:
        return [vary_cell(each) for each in rng.choices(_sample_column(column), k=count)]

    is_square = template.ndim > 1 and template.shape[0] == template.shape[1] and not hasattr(template, "index")
    return fill_table(template, min(rows, math.isqrt(rows) * 3) if is_square else rows, None, values)


def fill_table(template: Any, rows: int, width: int | None, values: Callable[[Any, int], list[Any]]) -> Any:
    """Return a new array or frame like `template`. `values(column, count)` supplies the cells of each column."""
    numpy = sys.modules["numpy"]

    def array(column: Any, shape: tuple[int, ...]) -> Any:
        cells = values(column, math.prod(shape))
        if column.dtype.kind in "iu" and isinstance(column.dtype, numpy.dtype):
            bounds = numpy.iinfo(column.dtype)  # Keep sums from overflowing, since nobody relies on how they wrap.
            cells = [max(bounds.min, -(2**24), min(bounds.max, 2**24, each)) for each in cells]
        if hasattr(column, "index"):
            return sys.modules["pandas"].Series(cells, dtype=column.dtype, name=column.name)
        return numpy.array(cells, column.dtype).reshape(shape)

    if hasattr(template, "columns"):
        return type(template)({name: array(column, (rows,)) for name, column in template.items()})
    rest = [width or (rows if size == template.shape[0] else size) for size in template.shape[1:]]
    return array(template, (rows, *rest))


def _sample_column(column: Any) -> list[Any]:
    pool: list[Any] = (column if hasattr(column, "index") else column.ravel())[:_MAX_VALUES].tolist()
    return pool
