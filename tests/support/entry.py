"""Steering calls through the native entry point or around it, and seeing which way they went."""

import contextlib
from unittest import mock

from restride.cpu.entry_abi import Environment
from restride.runtime import environment, operation
from restride.runtime.cache import forget_plans

# An operation's first call skips the entry point, the next is a miss, and the third is learnt as a repeated call.
CALLS_TO_LEARN = 3


def forget_calls():
    """Drop every launch and template, and the record of which calls have been seen."""
    forget_plans()
    environment._history[:] = 0


@contextlib.contextmanager
def python_only():
    """Send every call down the Python path and learn nothing from it, as the entry point does under TorchDynamo."""
    position = Environment._fields.index("is_compiling")
    probe = environment._words[position]
    environment._words[position] = id(_always)
    try:
        yield
    finally:
        if environment._words[position] == id(_always):  # Otherwise TorchDynamo has just been loaded.
            environment._words[position] = probe


def _always():
    return True


class PythonCalls:
    """Counts the calls that reach Python. It also raises any exception from a trace, which production code ignores."""

    def __enter__(self):
        self.count = 0
        self.traces = 0
        self._errors = []
        self._call = operation.call
        self._trace = operation.traced_template
        operation.call = self._counted
        operation.traced_template = self._traced
        return self

    def __exit__(self, *_):
        operation.call = self._call
        operation.traced_template = self._trace
        if self._errors:
            raise self._errors[0]

    def _counted(self, *request):
        self.count += 1
        return self._call(*request)

    def _traced(self, *arguments):
        self.traces += 1
        try:
            return self._trace(*arguments)
        except Exception as error:
            self._errors.append(error)
            raise


def natively(call):
    """Make a call, check that the entry point served it with no help from Python, and return its result."""
    with mock.patch.object(operation, "call", side_effect=AssertionError("The call reached the Python path.")):
        return call()


def learn_launch(call):
    """Repeat a call until the entry point has a launch for it."""
    for _ in range(CALLS_TO_LEARN):
        call()
    natively(call)


def learn_template(call_with_extent, extent):
    """Make calls with extents around this one, until a template serves it although it has not been seen."""
    forget_calls()
    with PythonCalls():
        for distance in (-3, -2, -1, 1, 2):
            call_with_extent(extent + distance)
    natively(lambda: call_with_extent(extent))
    environment._history[:] = 0
