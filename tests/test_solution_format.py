import numpy as np
import pytest

from evolve.solution_format import (
    MAX_SOLUTION_BYTES,
    NotASolutionError,
    decode_solution,
    describe_solution,
    encode_solution,
    to_plain_solution,
)


@pytest.mark.parametrize(
    "value", [[], "text", [1, 2.5, None, True], (1, [2, (3,)]), {"type": "array", (0, 1): {2}}, [1 + 2j, 10**30]]
)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(decode_solution(encode_solution(value))) == repr(value)


@pytest.mark.parametrize(
    "array", [np.arange(24, dtype="int8").reshape(2, 3, 4), np.eye(2).T / 3, np.zeros((0, 2)), np.array([True])]
)
def test_an_array_keeps_its_shape_and_type_and_is_written_as_lists(array):
    text = encode_solution(array)
    back = decode_solution(text)
    assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())
    assert to_plain_solution(text) == array.tolist()


def test_a_description_gives_types_and_shapes():
    text = encode_solution((np.zeros((26, 2)), [(1, 2.0)] * 3, {"sum": np.float64(1)}))
    assert describe_solution(text) == (
        "tuple (float64 array of shape (26, 2), list of 3 (each tuple (int, float)), {'sum': float})"
    )


def test_what_cannot_be_kept_is_refused_with_the_cause():
    loop = []
    loop.append(loop)
    for value, cause in [([object()], "holds a"), (loop, "contains itself"), ("x" * MAX_SOLUTION_BYTES, "4 MiB")]:
        with pytest.raises(NotASolutionError, match=cause):
            encode_solution(value)
