"""What is asked: problems, their signatures and their keys. Nothing here says how the work is done."""

from restride.problem.parameters import PARAMETERS, Rounding, working_type
from restride.problem.problems import (
    Masked,
    PaddingProblem,
    Problem,
    ReorderProblem,
    RowProblem,
    SoftmaxBackwardProblem,
    SoftmaxProblem,
    parse_key,
)

__all__ = [
    "PARAMETERS",
    "Masked",
    "PaddingProblem",
    "Problem",
    "ReorderProblem",
    "Rounding",
    "RowProblem",
    "SoftmaxBackwardProblem",
    "SoftmaxProblem",
    "parse_key",
    "working_type",
]
