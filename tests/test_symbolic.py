"""A template either declines its inputs or computes what plain Python does."""

import itertools
import math
import operator
import random
import threading

import numpy as np
import pytest

from restride.cpu.templates import instantiate, template_of
from restride.cpu.words import Words
from restride.symbolic import SymInt, Trace, is_tracing, maximum, minimum, resolved


def traced(function, *example):
    """Return a function that gives the results of this function's template, or None where the template declines."""
    with Trace() as trace:
        words = Words(function(*map(trace.input, example)))
    template = template_of(words, trace)

    def evaluate(*inputs):
        result = instantiate(template, inputs)
        return result and np.frombuffer(result, np.int64).tolist()

    return evaluate


def accepted(function, example):
    """Return the inputs from -20 to 20 that the template of a function of one integer takes, checking each result."""
    template = traced(lambda x: [function(x)], example)
    inputs = [x for x in range(-20, 21) if template(x)]
    assert [template(x) for x in inputs] == [[function(x)] for x in inputs]
    return inputs


EVERY_INPUT = range(-20, 21)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x: 3 * x * x - x // 4 + x % 3, EVERY_INPUT),
        (lambda x: minimum(x, 7) + maximum(-x, 2), EVERY_INPUT),
        (lambda x: int(x + x == 2 * x) + int(x * 6 % 3 == 0) + int(x % 4 < 4), EVERY_INPUT),
        (lambda x: x if x < 9 else 0, range(-20, 9)),
        (lambda x: x if 2.5 < x <= 7.5 else 0, range(3, 8)),
        (lambda x: x if x != 3 else 0, [x for x in EVERY_INPUT if x != 3]),
        (lambda x: x if x else 1, [x for x in EVERY_INPUT if x]),
        (lambda x: x if x % 2 else 0, range(-19, 21, 2)),
        (lambda x: min(x, 7), range(-20, 8)),
        (abs, range(21)),
        (lambda x: 100 // x, range(1, 21)),
        (lambda x: x.bit_length(), range(4, 8)),
        (lambda x: len(range(x)), [5]),
        (lambda x: {5: 1}.get(x, 0), [5]),
        (lambda x: math.gcd(x, 10), [5]),
        (lambda x: int(x / 2), [5]),
        (lambda x: int(x * 0.5), [5]),
        (lambda x: int(x // -2.5), [5]),
        (lambda x: x // -2, [5]),
        (lambda x: len(f"{x}"), [5]),
    ],
)
def test_a_template_takes_exactly_the_inputs_that_follow_the_traced_branches(function, inputs):
    assert accepted(function, 5) == list(inputs)


def test_a_comparison_of_two_unknowns_guards_only_their_order():
    template = traced(lambda a, b: [a - b if a > b else 0, int(b < a), int(a == b)], 5, 2)
    assert template(1000, -3) == [1003, 1, 0]
    assert template(4, 4) is None


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul])
def test_a_result_that_overflows_a_word_is_declined(operation):
    template = traced(lambda a, b: [operation(a, b)], 3, 4)
    extremes = [0, 1, -1, 2**31, 2**32, -(2**32), 2**62, 2**63 - 1, -(2**63)]
    for a, b in itertools.product(extremes, repeat=2):
        exact = operation(a, b)
        assert template(a, b) == [exact] or (template(a, b) is None and abs(exact) >= 2**62)


@pytest.mark.parametrize("is_huge", [lambda a: a * a > 2**63, lambda a: a * a // 2**62 > 2, lambda a: a * a == 2**80])
def test_a_branch_on_a_number_beyond_a_word_is_guarded(is_huge):
    template = traced(lambda a: [int(is_huge(a))], 3)
    assert template(4) == [0]
    assert template(2**40) is None


def test_a_symbol_acts_as_its_value_outside_its_trace_and_in_other_threads():
    seen = []
    with Trace() as trace:
        x = trace.input(6)
        thread = threading.Thread(target=lambda: seen.extend([is_tracing(), x + 1, x > 3]))
        thread.start()
        thread.join()
        with Trace():
            assert type(resolved(x)) is int
        assert type(resolved(x)) is SymInt
    assert seen == [False, 7, True]
    assert (type(x * 2), hash(x), x.is_guarded, is_tracing()) == (int, hash(6), False, False)


def test_a_plain_word_replaces_a_symbolic_one():
    with Trace() as trace:
        x = trace.input(6)
        words = Words([x, x + 1])
        words.write(0, [9])
    assert np.frombuffer(instantiate(template_of(words, trace), [20]), np.int64).tolist() == [9, 21]


def test_a_template_may_be_larger_than_the_stack_memory_for_it():
    def function(x):
        return [x + k % 50 for k in range(20_000)]

    assert traced(function, 1)(70) == function(70)


BINARY = (
    *[operator.add, operator.sub, operator.mul] * 2,
    *[operator.floordiv, operator.mod, minimum, maximum] * 2,
    min,
    lambda a, b: abs(a),
    lambda a, b: -(-a // b) * b,
    lambda a, b: a * b // b,
    lambda a, b: sum(divmod(a, b)),
    lambda a, b: a.bit_length(),
)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
CONSTANTS = (-3, -1, 0, 1, 1, 2, 2, 3, 4, 16)


def random_program(seed):
    """Return a function of three integers, each of whose steps chooses between two expressions of earlier results."""

    def program(*inputs):
        rng = random.Random(seed)
        values = list(inputs)

        def operand():
            return rng.choice(values) if rng.random() < 0.65 else rng.choice(CONSTANTS)

        for _ in range(rng.randint(1, 9)):
            branches = [(rng.choice(BINARY), operand(), operand()) for _ in range(2)]
            comparison, left, right = rng.choice(COMPARISONS), operand(), operand()
            operation, a, b = branches[rng.random() < 0.5 and comparison(left, right)]
            try:
                values.append(operation(a, b))
            except ZeroDivisionError:
                values.append(7)
        return values[-rng.randint(1, 3) :]

    return program


@pytest.mark.parametrize("seeds", [range(400), pytest.param(range(400, 3000), marks=pytest.mark.slow)], ids=str)
def test_the_template_of_a_random_program_declines_or_agrees_with_python(seeds):
    agreements = 0
    for seed in seeds:
        rng = random.Random(-seed)
        program = random_program(seed)
        example = [rng.randint(-4, 12) for _ in range(3)]
        template = traced(program, *example)
        assert template(*example) == program(*example), seed
        for _ in range(40):
            inputs = [
                rng.choice([x, x + 1, x - 1, rng.randint(-20, 40), rng.randint(-(2**33), 2**33)]) for x in example
            ]
            if result := template(*inputs):
                assert result == program(*inputs), (seed, inputs)
                agreements += 1
    assert agreements > 10 * len(seeds)
