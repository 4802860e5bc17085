"""The row kernel, which runs any body over a line of rows.

It takes the rows a batch at a time, and each stage of the body is a batch behind the one before. All stages share one
loop, so memory is read and written all the while that the arithmetic runs. With the three stages of a softmax:

    turn                        0    1    2    3    4
    read, and take the maximum  A    B    C
    exponentiate, and add up         A    B    C
    divide, and write                     A    B    C

Within that loop the last stage goes first. So each stage reads what was kept for it just before the stage in front
keeps the next batch's in the same place, and one batch's worth of scratch memory serves.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from restride.cpu.emit.function import Function
from restride.cpu.emit.reduce.operands import RowOperand, VectorIndex
from restride.cpu.emit.reduce.stages import RowContext, StageEmitter
from restride.cpu.emit.values import F64, Value
from restride.cpu.plan.kernels import RowKernel

_SUMMED_AT_ONCE = 24  # vectors, in the working type. Their total joins one in f64, so errors do not grow with the row.


def emit_row_kernel(f: Function, kernel: RowKernel) -> None:
    context, workers = RowContext(f, kernel), list[StageEmitter]()
    for stage in kernel.stages:
        workers.insert(0, StageEmitter(context, stage, workers[0] if workers else None))
    batch_rows = context.size.columns * context.lanes.rows_per_vector
    start, stop = f.arguments[1] * batch_rows, (f.arguments[2] * batch_rows).min(context.size.rows)
    with f.loop(start - batch_rows * (len(workers) - 1), stop, batch_rows) as last:
        for ahead, each in enumerate(workers):
            first = last + batch_rows * ahead
            each.begin_batch(first, (first < start).select(0, (stop - first).min(batch_rows).max(0)))
        busy = [each for each in workers if each.has_elements]
        if busy:
            (_row_by_row if kernel.row_by_row else _position_by_position)(f, context, busy)
    f.finish()


def _columns(
    f: Function, workers: list[StageEmitter], roomy: list[Value], unrolling: int = 1
) -> Iterator[tuple[Value, list[StageEmitter]]]:
    """Loops over a batch's columns, each with the stages that share it.

    The first has all of them, and goes as far as each has a column and each array has room. Then each finishes alone.
    """
    together = functools.reduce(Value.min, [each.columns for each in workers] + roomy).max(0)
    for column in f.unrolled(0, together, unrolling):
        yield column, workers
    for each in workers:
        with f.loop(together, each.columns) as column:
            yield column, [each]


def _unrolling(context: RowContext) -> int:
    """A peak takes so few instructions that a loop's own would be half of them. More than 4 gains nothing."""
    return 4 if context.kernel.body.only_compares else 1


def _row_by_row(f: Function, context: RowContext, workers: list[StageEmitter]) -> None:
    """For long rows. What is known of a row, and what is being found, stay in registers."""
    for column, sharing in _columns(f, workers, []):
        _one_row(f, context, sharing, column)


def _one_row(f: Function, context: RowContext, workers: list[StageEmitter], column: Value) -> None:
    accumulators, last = (
        [accumulator for each in workers for accumulator in each.accumulators.values()],
        context.lanes.last,
    )
    kept = context.kept + column * (last + 1) * context.kept_pitch
    for each in workers:
        each.recall(column)
        for array in each.aimed:
            array.aim_at_column(column)
    for accumulator in accumulators:
        accumulator.clear()
    sums = {
        accumulator: f.variable(accumulator.partial.value.cast("fpext", F64))
        for accumulator in accumulators
        if accumulator.adds
    }

    def visit(position: Value, *, is_tail: bool) -> None:
        for each in workers:
            each.work(VectorIndex(column, position, is_tail, not is_tail), kept + position * context.kept_pitch)

    at_once = _SUMMED_AT_ONCE if sums else last
    with f.loop(0, last, at_once) as start:
        with f.when(start > 0):
            for accumulator, total in sums.items():
                total.value += accumulator.partial.value.cast("fpext", F64)
                accumulator.clear()
        for position in f.unrolled(start, (start + at_once).min(last), _unrolling(context)):
            visit(position, is_tail=False)
    visit(last, is_tail=True)
    with f.when(last > _SUMMED_AT_ONCE):
        for accumulator, total in sums.items():
            total.value += accumulator.partial.value.cast("fpext", F64)
            accumulator.partial.value = total.value.cast("fptrunc", context.lanes.working)
    for accumulator in accumulators:
        accumulator.put_down(column)


def _position_by_position(f: Function, context: RowContext, workers: list[StageEmitter]) -> None:
    """For all others. Tails go first, so that what one spills into the next row is then overwritten."""
    last = context.lanes.last
    _one_position(f, context, workers, last, is_tail=True)
    with f.loop(0, last, _SUMMED_AT_ONCE) as start:
        stop = (start + _SUMMED_AT_ONCE).min(last)
        with f.loop(start, stop) as position:
            _one_position(f, context, workers, position, is_tail=False)
        with f.when(last > _SUMMED_AT_ONCE):
            for each in workers:
                for accumulator in (accumulator for accumulator in each.accumulators.values() if accumulator.adds):
                    accumulator.bank(each.columns, start.equals(0), stop.equals(last))


def _one_position(
    f: Function, context: RowContext, workers: list[StageEmitter], position: Value, *, is_tail: bool
) -> None:
    kept, arrays = (
        context.kept + position * context.size.columns * context.kept_pitch,
        [a for each in workers for a in each.aimed],
    )
    for array in arrays:
        array.aim_at_position(position)
    is_whole = context.lanes.direction == "along rows" and not is_tail
    roomy = [] if is_whole else [array.roomy for array in arrays if isinstance(array, RowOperand)]
    for column, sharing in _columns(f, workers, roomy, _unrolling(context)):
        for each in sharing:
            each.recall(column)
            for accumulator in each.accumulators.values():
                accumulator.clear() if is_tail else accumulator.pick_up(column)
            each.work(
                VectorIndex(column, position, is_tail, is_whole or sharing is workers),
                kept + column * context.kept_pitch,
            )
            for accumulator in each.accumulators.values():
                accumulator.put_down(column)
