"""The thread pool: the `parallel_for` with which Python's calls run their programs.

A caller puts a job on its stack, offers it to whichever workers are free, and does index 0 itself. At the end it takes
back the offers that nobody took up, since the runner's task has by then done their work. So a caller never waits for a
sleeping worker, any number of callers share the workers, and a thread that fails to start costs only speed.

A worker's mailbox is one word, changed only by compare-and-swap:

    UNBORN, ASLEEP or SPINNING  --caller-->  job  --worker-->  job | TAKEN  --worker-->  SPINNING  --worker-->  ASLEEP
                                              '---caller---->  SPINNING

Workers never hold a Python object or thread state, so the interpreter can exit under them.
"""

from __future__ import annotations

from typing import Any

from restride.cpu.abi import WORDS_PER_LINE
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.values import I32, I64, PTR, VOID, Value
from restride.cpu.target import Target

UNBORN, SPINNING, ASLEEP = 0, 2, 4
TAKEN = 1
SPINS = 4000  # pauses before a worker sleeps: about 0.1 ms, which bridges the gap between back-to-back calls

# The pool is a cache line that holds its `Context`, and then a line for each worker.
MAILBOX, LOCK, SEAT = range(3)
TASK, ARGUMENT = JOB = range(2)


def emit_pool(module: Any, target: Target, name: str) -> None:
    _emit_worker(Function(module, target, f"{name}_worker", VOID, [PTR]))
    _emit_parallel_for(Function(module, target, f"{name}_parallel_for", VOID, [PTR, I32, PTR, PTR]), f"{name}_worker")


def _pause(f: Function) -> None:
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause", VOID)
    elif f.target.is_arm:
        f.call("llvm.aarch64.isb", VOID, f.constant(15, I32))


def _emit_worker(f: Function) -> None:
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
            _do(f, Pointer(job.cast("inttoptr", PTR), PTR), worker[SEAT])
            mailbox.atomic("xchg", SPINNING)
            spins.value = f.constant(0)
        _pause(f)
        spins.value += 1
        with f.when(spins.value > SPINS), f.when(mailbox.exchange_if(SPINNING, ASLEEP)):
            f.call("PyThread_acquire_lock", I32, lock, f.constant(1, I32))
            spins.value = f.constant(0)
    f.finish()


def _emit_parallel_for(f: Function, worker_main: str) -> None:
    pool, count = Pointer(f.arguments[0]), f.arguments[1].resized(64)
    job = f.local(I64, len(JOB)).to(PTR)
    job[TASK], job[ARGUMENT] = f.arguments[2:]
    with f.loop(1, count) as seat:
        _offer(f, pool + seat * WORDS_PER_LINE, seat, job.as_integer(), worker_main)
    _do(f, job, f.constant(0))
    with f.loop(1, count) as seat:
        _withdraw(f, pool + seat * WORDS_PER_LINE + MAILBOX, job.as_integer())
    f.finish()


def _do(f: Function, job: Pointer, seat: Value) -> None:
    f.call_at(job + TASK, job[ARGUMENT], seat.resized(32))


def _offer(f: Function, worker: Pointer, seat: Value, job: Value, worker_main: str) -> None:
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
