"""The entry point itself, which finds a call's `LaunchHeader` or makes it from a template.

Its instance is a tuple whose first item holds the operation's `Dispatch`.
"""

from __future__ import annotations

from typing import Any

from restride.cpu.abi import DECLINED, DONE, UNLINKED, Header, Instance
from restride.cpu.emit.entry.arguments import READ, emit_read
from restride.cpu.emit.entry.frame import RAISED, UNUSUAL, Frame
from restride.cpu.emit.entry.launch import emit_launch
from restride.cpu.emit.entry.tables import Key, Table, emit_store
from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.instantiate import free_instance, new_instance, words_of
from restride.cpu.emit.python import Builtin, Object, new_bytes, new_integer
from restride.cpu.emit.values import I32, I64, PTR, VOID, Value
from restride.cpu.entry_abi import HISTORY_SLOTS, RUNS_PROGRAM, Dispatch, KeyHeader, LaunchHeader
from restride.cpu.target import Target

# Answers besides those of `frame`, for a call that Python must learn from
_NO_TEMPLATE = 2
_WORTH_PLANNING = 3

_MAX_KEPT_WORDS = 4 << 10  # of a launch that a template made. This bounds the memory of the table.


def emit_entry_point(module: Any, target: Target, name: str) -> None:
    emit_store(Builtin(module, target, f"{name}_store"))
    emit_read(module, target, name)
    emit_launch(module, target, name)
    _emit_from_templates(Function(module, target, f"{name}_from_templates", I64, [PTR, PTR, I64, I64, I64]), name)
    _emit_miss(Function(module, target, f"{name}_miss", I64, [PTR, PTR, I64, I64, PTR, I64]), name)
    _emit_enter(Builtin(module, target, f"{name}_enter"), name)
    _emit_has_key(Builtin(module, target, f"{name}_has_key"), name)


def _emit_enter(f: Builtin, name: str) -> None:
    own = f.instance[0].words()
    dispatch = own.record(Dispatch)
    with f.when(~f.keywords.is_null):
        f.finish(Object(f, dispatch.with_keywords).called_with(f.given, f.count, f.keywords).address)
    frame = Frame.new(f, dispatch.environment, operation=own.as_integer())
    answer = f.variable(UNUSUAL)
    with f.when(~_is_compiling(f, frame)):
        answer.value = f.call(f"{name}_read", I64, frame.memory, f.given, f.count, 0)
    with f.when(answer.value.equals(READ)):
        key = _joined_key(f, frame)
        entry = _launches(f, dispatch, frame).find(f, key)
        is_spent = f.variable(0)
        with f.when(~entry.is_null):
            launch = entry[0].words() + key.stored_length
            is_spent.value = _spend(f, launch).resized(64)
            with f.when(is_spent.value.equals(0)):
                answer.value = f.call(f"{name}_launch", I64, frame.memory, launch)
            entry.release()
        with f.when(entry.is_null | is_spent.value.differs(0)):
            answer.value = f.call(f"{name}_miss", I64, own, frame.memory, key.hash, is_spent.value, f.given, f.count)
    frame.release()
    with f.when(answer.value.equals(UNUSUAL)):
        answer.value = Object(f, dispatch.in_python).called_with(f.given, f.count).word
    f.finish(Object(f, answer.value).address)


def _emit_has_key(f: Builtin, name: str) -> None:
    """Emit `has_key(arguments, key)`, as a method of the environment's address. It reads the arguments again."""
    arguments = f.argument(0)
    stored = f.argument(1).words()
    frame = Frame.new(f, f.instance.integer(), operation=stored[len(KeyHeader._fields)])
    status = f.call(f"{name}_read", I64, frame.memory, arguments.items, arguments.length(), 0)
    frame.release()
    f.finish_if(status.equals(RAISED), f.null)
    with f.when(status.differs(READ)):
        f.give(0)
    f.give(_joined_key(f, frame).is_at(f, stored).resized(64))


def _joined_key(f: Function, frame: Frame) -> Key:
    """Copy the sizes after the structure, and return the key of both."""
    structure_length = frame.structure.length.value
    with f.loop(0, frame.sizes.length.value) as k:
        frame.structure.words[structure_length + k] = frame.sizes.words[k]
    return Key.of(f, frame.structure.words, structure_length + frame.sizes.length.value)


def _is_compiling(f: Function, frame: Frame) -> Value:
    """Return whether TorchDynamo may trace any Python code that is called from here."""
    probe = Object(f, frame.environment.is_compiling)
    is_true = f.variable(f.constant(0, I32))
    with f.when(~probe.is_null):
        answer = probe.called()
        f.finish_if(answer.is_null, f.null)
        is_true.value = f.call("PyObject_IsTrue", I32, answer.address)
        answer.release()
    return is_true.value.differs(0)


def _launches(f: Function, dispatch: Dispatch[Value], frame: Frame) -> Table:
    return Table(Object(f, dispatch.launches), dispatch.launch_mask, frame.environment.none)


def _spend(f: Function, launch: Pointer) -> Value:
    """Take one run's work from a launch's budget, and return whether the budget is used up."""
    record = launch.record(LaunchHeader)
    budget = launch + LaunchHeader._fields.index("budget")
    with f.when(record.action.equals(RUNS_PROGRAM)):
        budget[0] -= (launch + record.program).record(Header).cost
    return budget[0] < 0


def _whole_key(frame: Frame, key_hash: Value) -> Key:
    return Key(key_hash, frame.structure.length.value + frame.sizes.length.value, frame.structure.words)


def _emit_miss(f: Function, name: str) -> None:
    """Emit `miss(dispatch, frame, hash, is_spent, arguments, count)`, for a call that has no launch to use."""
    own, memory, key_hash, is_spent, given, count = f.arguments
    dispatch = Pointer(own).record(Dispatch)
    frame = Frame(f, Pointer(memory))
    environment = frame.environment
    history = Pointer.at(environment.history) + (key_hash & HISTORY_SLOTS - 1)
    is_repeated = history[0].equals(key_hash).resized(64)
    history[0] = key_hash

    structure = Key.of(f, frame.structure.words, frame.structure.length.value)
    answer = f.variable((is_repeated | is_spent).differs(0).select(f.constant(_WORTH_PLANNING), _NO_TEMPLATE))
    found = f.variable(0)
    with f.when(is_spent.equals(0) & dispatch.families.differs(0)):
        families = Table(Object(f, dispatch.families), dispatch.family_mask, environment.none)
        found.value = families.find(f, structure).word
    family = Object(f, found.value)
    with f.when(~family.is_null):
        served = f.call(f"{name}_from_templates", I64, own, memory, family[1].word, key_hash, is_repeated)
        with f.when(served.differs(_NO_TEMPLATE) & served.differs(_WORTH_PLANNING)):
            family.release()
            f.finish(served)
        answer.value = answer.value.max(served)

    arguments = Object.returned_by(f, "PyTuple_New", count)
    keys = [(key, new_bytes(f, None, key.stored_length)) for key in (_whole_key(frame, key_hash), structure)]
    made = [arguments, *[words for _, words in keys]]
    result = f.variable(RAISED)
    with f.when(~(made[0].is_null | made[1].is_null | made[2].is_null)):
        with f.loop(0, count) as k:
            arguments.set_item(k, Object(f, Pointer(given)[k]).retained())
        for key, words in keys:
            key.write(f, words.words())
        family_or_none = Object(f, family.is_null.select(environment.none, family.word))
        is_worth_planning = Object(f, answer.value.equals(_WORTH_PLANNING).select(environment.true, environment.false))
        result.value = Object(f, dispatch.learn).called(*made, family_or_none, is_worth_planning).word
    for each in (*made, family):
        each.release()
    f.finish(result.value)


def _emit_from_templates(f: Function, name: str) -> None:
    """Emit `from_templates(dispatch, frame, templates, hash, is_repeated)`, which runs the first template that fits.

    The launch of a repeated call is kept, so that its later calls need no template.
    """
    own, memory, templates_word, key_hash, is_repeated = f.arguments
    frame = Frame(f, Pointer(memory))
    environment = frame.environment
    templates = Object(f, templates_word)
    instance = new_instance(f, links=True)

    def leave(answer: Value | int) -> None:
        free_instance(f, instance)
        f.finish(f.constant(answer) if isinstance(answer, int) else answer)

    number = f.variable(0)
    with f.forever():
        with f.when(number.value >= templates.length()):
            leave(_NO_TEMPLATE)
        template = templates[number.value]
        status = f.call_address(environment.instantiate, template[0].words(), frame.sizes.words, instance, returns=I64)
        with f.alternatives() as case:
            with case(status.equals(DECLINED)):
                number.value += 1
            with f.when(status.differs(DONE) & status.differs(UNLINKED)):
                leave(UNUSUAL)
            launch, length = words_of(instance), instance.record(Instance).length
            with f.when(_spend(f, launch) | (is_repeated.differs(0) & (length > _MAX_KEPT_WORDS))):
                leave(_WORTH_PLANNING)
            with f.when(status.equals(DONE)):
                with f.when(is_repeated.differs(0)):
                    table = _launches(f, Pointer(own).record(Dispatch), frame)
                    _keep(f, table, _whole_key(frame, key_hash), launch, length, template)
                leave(f.call(f"{name}_launch", I64, memory, launch))
            with f.when(_link(f, Object(f, environment.link), instance.record(Instance))):
                leave(RAISED)
    f.builder.unreachable()


def _link(f: Function, link: Object, instance: Instance[Value]) -> Value:
    """Have Python compile the kernel that an instance lacks, and return whether that raised an exception."""
    kernel_set, choice = new_integer(f, instance.kernel_set), new_integer(f, instance.choice)
    answer = f.variable(RAISED)
    with f.when(~(kernel_set.is_null | choice.is_null)):
        answer.value = link.called(kernel_set, choice).word
    for each in (kernel_set, choice, Object(f, answer.value)):
        each.release()
    return answer.value.equals(RAISED)


def _keep(f: Function, table: Table, key: Key, launch: Pointer, length: Value, template: Object) -> None:
    """Store a launch in the table, unless memory runs out. The template keeps the launch's objects alive."""
    entry = Object.returned_by(f, "PyTuple_New", 2)
    words = new_bytes(f, None, key.stored_length + length)
    is_made = ~(entry.is_null | words.is_null)
    with f.when(is_made):
        f.copy_words(key.write(f, words.words()), launch, length)
        entry.set_item(0, words.retained())
        entry.set_item(1, template.retained())
        table.store(f, entry)
    with f.when(~is_made):
        f.call("PyErr_Clear", VOID)
    entry.release()
    words.release()
