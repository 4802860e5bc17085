"""The thread pool, in native code: from the Python call to the last kernel without the interpreter.

A caller puts a job on its stack, offers it to whichever workers are free, and sets to work itself. Each thread has its
own share of the tasks, the same from call to call so that its cache stays warm, and helps with the others' shares when
its own is done. At the end the caller takes back the offers that nobody took up. So it never waits for a sleeper, any
number of callers share the workers, and a thread that fails to start costs only speed.

A worker's mailbox is one word, changed only by compare-and-swap:

    UNBORN, ASLEEP or SPINNING  --caller-->  job  --worker-->  job | TAKEN  --worker-->  SPINNING  --worker-->  ASLEEP
                                              '---caller---->  SPINNING

Workers never hold a Python object or thread state, so the interpreter can exit under them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from restride.cpu.abi import INDICES, MAX_OPERANDS, OFFSETS, WORDS_PER_LINE, Guard, Header, Stage
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.offsets import emit_look_up
from restride.cpu.emit.python import Builtin, Object
from restride.cpu.emit.values import I8, I32, I64, PTR, VOID, Value
from restride.cpu.target import Target

UNBORN, SPINNING, ASLEEP = 0, 2, 4
TAKEN = 1
_LONG_TASKS_EACH = 16  # for a thread: enough that others can help one that falls behind
SPINS = 4000  # pauses before a worker sleeps: about 0.1 ms, which bridges the gap between back-to-back calls

# The pool is a line whose first word is the number of threads allowed, then a line for each worker.
MAILBOX, LOCK, SEAT = range(3)
# A job. SHARED is a counter line for each thread, and then their scratch memory.
PROGRAM, OPERANDS, CONSTANTS, SHARED, THREADS = JOB = range(5)
DONE, DECLINED = 0, 1


def emit_launcher(module: Any, target: Target, name: str) -> None:
    _emit_run_task(Function(module, target, f"{name}_task", VOID, [PTR, PTR, PTR, I64, I64, PTR]))
    _emit_work(Function(module, target, f"{name}_work", VOID, [PTR, I64]), f"{name}_task")
    worker = Function(module, target, f"{name}_worker", VOID, [PTR])
    _emit_worker(worker, f"{name}_work")
    emit_look_up(Function(module, target, f"{name}_look_up", I64, [PTR, PTR, PTR]))
    _emit_launch(Builtin(module, target, f"{name}_launch"), f"{name}_work", f"{name}_look_up", worker)


def _emit_run_task(f: Function) -> None:
    """A task is an equal share of every stage's items.

    So the stages move through the tensor together. Where they share lines, as a block's whole and padded parts do, one
    thread writes both parts while the line is in its cache. Each stage rounds its shares at another place, or those
    with few items would all fall to one task.
    """
    program, operands, constants, task, tasks, scratch = f.arguments
    header = Pointer(program).record(Header)
    stages = Pointer(program) + len(Header._fields) + header.arrays * len(Guard._fields)
    with f.loop(0, header.stages) as index:
        record = stages + index * len(Stage._fields)
        stage = record.record(Stage)
        start = task * stage.items + index * tasks // header.stages
        first, stop = start // tasks, (start + stage.items) // tasks
        with f.when(first < stop):
            kernel, arguments = record + Stage._fields.index("kernel"), Pointer(program) + stage.arguments
            f.call_at(kernel, arguments, first, stop, operands, constants, scratch)
    f.finish()


def _emit_work(f: Function, run_task: str) -> None:
    """Do tasks until none is left."""
    job, seat = Pointer(f.arguments[0]), f.arguments[1]
    program, operands, constants, shared = (job.to(PTR)[field] for field in (PROGRAM, OPERANDS, CONSTANTS, SHARED))
    header, threads, counters = Pointer(program).record(Header), job[THREADS], Pointer(shared)
    scratch = (counters + threads * WORDS_PER_LINE).to(I8) + seat * header.scratch_bytes
    each = threads.equals(1).select(1, (header.long_tasks // threads).max(1).min(_LONG_TASKS_EACH))
    tasks = header.long_tasks.equals(0).select(header.tasks, header.tasks.min(threads * each))
    with standard_arithmetic(f), f.loop(0, threads) as turn:
        share = (seat + turn) % threads
        start, stop = share * tasks // threads, (share + 1) * tasks // threads
        with f.forever() as leave_if:
            task = start + (counters + share * WORDS_PER_LINE).atomic("add", 1)
            leave_if(task >= stop)
            f.call(run_task, VOID, program, operands, constants, task, tasks, scratch)
    if f.target.is_x86:  # where no ordinary fence of LLVM's makes streamed stores visible to other threads
        f.call("llvm.x86.sse.sfence", VOID)
    f.finish()


@contextmanager
def standard_arithmetic(f: Function) -> Iterator[None]:
    """Round to nearest and keep subnormals, whatever mode this thread was left in."""
    if f.target.is_x86:
        saved, standard = f.local(I32), f.local(I32)
        standard[0] = 0x1F80
        f.call("llvm.x86.sse.stmxcsr", VOID, saved)
        f.call("llvm.x86.sse.ldmxcsr", VOID, standard)
        yield
        f.call("llvm.x86.sse.ldmxcsr", VOID, saved)
    elif f.target.is_arm:
        mode = f.call("llvm.aarch64.get.fpcr", I64)
        f.call("llvm.aarch64.set.fpcr", VOID, 0)
        yield
        f.call("llvm.aarch64.set.fpcr", VOID, mode)
    else:
        yield


def _pause(f: Function) -> None:
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause", VOID)
    elif f.target.is_arm:
        f.call("llvm.aarch64.isb", VOID, f.constant(15, I32))


def _emit_worker(f: Function, work: str) -> None:
    worker = Pointer(f.arguments[0])
    mailbox, lock = worker + MAILBOX, f.call("PyThread_allocate_lock", PTR)
    with f.when(Pointer(lock).as_integer().equals(0)):
        f.finish()
    f.call("PyThread_acquire_lock", I32, lock, f.constant(1, I32))  # so that the next acquire sleeps
    worker.to(PTR)[LOCK] = lock
    spins = f.variable(0)
    with f.forever():
        job = mailbox.atomic_load()
        with f.when(job > ASLEEP), f.when(mailbox.exchange_if(job, job | TAKEN)):
            f.call(work, VOID, job.cast("inttoptr", PTR), worker[SEAT])
            mailbox.atomic("xchg", SPINNING)
            spins.value = f.constant(0)
        _pause(f)
        spins.value += 1
        with f.when(spins.value > SPINS), f.when(mailbox.exchange_if(SPINNING, ASLEEP)):
            f.call("PyThread_acquire_lock", I32, lock, f.constant(1, I32))
            spins.value = f.constant(0)
    f.finish()


def _emit_launch(f: Builtin, work: str, look_up: str, worker_main: Function) -> None:
    """`launch(program, constants, buffers)`, which answers 0, or else has written nothing.

    A program that streams declines a misaligned first output. With a fourth argument it is an executable's `attempt`.
    For an index that is not allowed it answers `-1 - position`.
    """
    program, buffers = f.argument(0).words(), f.argument(2)
    header, operands = program.record(Header), f.local(PTR, MAX_OPERANDS)
    pool = Pointer(header.pool.cast("inttoptr", PTR))
    fresh = (header.arrays > buffers.length()).select(f.constant(1), 0)
    with f.loop(0, buffers.length()) as k:
        operands[k + fresh] = buffers[k][0].integer().cast("inttoptr", PTR)
    with f.when(fresh > 0):
        operands[0] = f.argument(3).integer().cast("inttoptr", PTR)
    with f.when(f.count > 3):
        _guard(f, program, buffers, fresh, operands.to(I64))
    with f.when((operands.to(I64)[0] & header.misalignment).differs(0)):
        f.give(DECLINED)

    threads, line = header.threads.min(pool[0]), 8 * WORDS_PER_LINE
    memory = f.allocate((own_bytes := threads * (header.scratch_bytes + line) + line) + header.table_bytes).to(I8)
    with f.when(header.lookup.differs(0)):
        operands[OFFSETS] = (memory + own_bytes).address
        refused = f.call(look_up, I64, program + header.lookup, operands[INDICES], operands[OFFSETS])
        with f.when(refused >= 0):
            f.call("PyMem_RawFree", VOID, memory)
            f.give(-1 - refused)
    shared, job = (memory + ((0 - memory.as_integer()) & (line - 1))).to(I64), f.local(I64, len(JOB))
    with f.loop(0, threads) as share:
        shared[share * WORDS_PER_LINE] = 0
    job[THREADS] = threads
    for field, pointer in (
        (PROGRAM, program),
        (OPERANDS, operands),
        (CONSTANTS, f.argument(1).words()),
        (SHARED, shared),
    ):
        job.to(PTR)[field] = pointer.address

    with f.when(header.releases_gil.equals(0)):
        f.call(work, VOID, job, 0)
    with f.when(header.releases_gil.differs(0)):
        state = f.call("PyEval_SaveThread", PTR)
        with f.loop(1, threads) as seat:
            _offer(f, pool + seat * WORDS_PER_LINE, seat, job.as_integer(), worker_main)
        f.call(work, VOID, job, 0)
        with f.loop(1, threads) as seat:
            _withdraw(f, pool + seat * WORDS_PER_LINE + MAILBOX, job.as_integer())
        f.call("PyEval_RestoreThread", VOID, state)
    f.call("PyMem_RawFree", VOID, memory)
    f.give(DONE)


def _guard(f: Builtin, program: Pointer, buffers: Object, fresh: Value, addresses: Pointer) -> None:
    """Decline unless every array lies within its buffer's bounds, and clear of each output."""
    header, guards = program.record(Header), program + len(Header._fields)
    with f.loop(fresh, header.arrays) as k:
        own = (guards + k * len(Guard._fields)).record(Guard)
        low, end = addresses[k] + own.low, addresses[k] + own.end
        with f.when(buffers[k - fresh].lacks(low, end)):
            f.give(DECLINED)
        with f.loop(0, k.min(header.outputs)) as output:
            other, address = (guards + output * len(Guard._fields)).record(Guard), addresses[output]
            in_place = addresses[k].equals(address) & (own.in_place >> output & 1).equals(1)
            with f.when((low < address + other.end) & (address + other.low < end) & ~in_place):
                f.give(DECLINED)


def _offer(f: Function, worker: Pointer, seat: Value, job: Value, worker_main: Function) -> None:
    mailbox = worker + MAILBOX
    with f.forever() as leave_if:
        state = mailbox.atomic_load()
        leave_if(state > ASLEEP)  # busy for another caller
        offered = mailbox.exchange_if(state, job)
        with f.when(offered & state.equals(ASLEEP)):
            f.call("PyThread_release_lock", VOID, worker.to(PTR)[LOCK])
        with f.when(offered & state.equals(UNBORN)):
            worker[SEAT] = seat
            f.call("PyThread_start_new_thread", I32, f.address_of(worker_main), worker)
        leave_if(offered)


def _withdraw(f: Function, mailbox: Pointer, job: Value) -> None:
    """Take the offer back, or wait for the worker to finish the task that it has in hand."""
    mailbox.exchange_if(job, SPINNING)
    spins = f.variable(0)
    with f.forever() as leave_if:
        leave_if(mailbox.atomic_load().differs(job | TAKEN))
        _pause(f)
        spins.value += 1
        with f.when(spins.value > SPINS):  # it has probably lost its core, perhaps to this thread
            f.call("restride_yield", I32)
