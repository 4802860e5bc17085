"""A concatenation is a problem like any other."""

import pickle

import pytest

from restride import DTypeError, Layout, LayoutError
from restride.problem import ConcatenateProblem, parse_key

FIRST = Layout((2, 3))
SECOND = Layout((2, 5), "aB4b", dtype="f16")
JOINED = Layout((2, 8), "ba")
PROBLEMS = [
    ConcatenateProblem((FIRST, SECOND), JOINED, 1),
    ConcatenateProblem((SECOND, FIRST), JOINED, 1),
    ConcatenateProblem((FIRST, Layout((2, 0)), SECOND), JOINED, 1),
    ConcatenateProblem((FIRST, FIRST), Layout((4, 3), dtype="s4"), 0),
    ConcatenateProblem((FIRST,), FIRST, 0),
    ConcatenateProblem((FIRST,), FIRST, 1),
]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_keys_and_pickles_give_the_problem_back(problem):
    for copy in (parse_key(problem.key), ConcatenateProblem.from_key(problem.key), pickle.loads(pickle.dumps(problem))):
        assert (copy, hash(copy), copy.key) == (problem, hash(problem), problem.key)


def test_two_problems_share_a_key_only_if_they_are_equal():
    assert len({problem.key for problem in PROBLEMS}) == len(PROBLEMS)
    assert ConcatenateProblem([Layout((2, 3), offset=7), SECOND], JOINED, -1).key == PROBLEMS[0].key


def test_sources_that_do_not_join_are_refused():
    with pytest.raises(LayoutError, match="join to the shape"):
        ConcatenateProblem((FIRST, FIRST), JOINED, 1)
    with pytest.raises(LayoutError, match="may differ only"):
        ConcatenateProblem((FIRST, SECOND), JOINED, 0)
    with pytest.raises(DTypeError, match="one or more"):
        ConcatenateProblem((), JOINED, 1)
