"""Read from vLLM's source which modules each model fuses, and which Linear modules it never quantises.

vLLM is parsed and never imported, so this needs neither its dependencies nor a GPU. The reader starts at the class that
the registry names and follows the constructors, noting whether each call hands on the quantisation config:

    class Model:   self.encoder = Encoder(quant_config=quant_config)
                   self.pooler = Pooler(config)
    class Encoder: self.dense = RowParallelLinear(..., quant_config=quant_config)    quantized:   encoder.dense
    class Pooler:  self.dense = nn.Linear(...)                                       unquantized: pooler.dense

Both branches of every condition are followed, so the result covers all the configs of an architecture. Paths leave out
list indices: `model.layers.mlp.gate` stands for that module in every layer.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

_MODELS = "vllm.model_executor.models"
_LINEAR_MODULE = "vllm.model_executor.layers.linear"
_FUSED_EXPERTS = "w13"
_CONFIG_NAMES = ("quant_config", "vllm_config")
# The Transformers backend finds these by tracing the model when it loads, so its source does not list them.
_TRACED_GROUPS = {("k_proj", "q_proj", "v_proj"): "qkv_proj", ("gate_proj", "up_proj"): "gate_up_proj"}


@dataclass(frozen=True)
class ServedModel:
    fused: Mapping[tuple[str, ...], str]  # each group of checkpoint leaf names, and the module that vLLM makes of it
    unquantized: frozenset[str]  # paths, in vLLM's names, of Linear modules that have no parameter for a scale
    quantized: frozenset[str]  # paths of Linear modules that follow the config; a condition may put a path in both
    nested: frozenset[str]  # paths of inner models whose architecture comes from the config, such as `text_config`
    renames: tuple[tuple[str, str], ...]  # substrings of checkpoint names, and what vLLM replaces them with
    uses_transformers_backend: bool  # vLLM runs transformers' own model, so the three sets of paths are empty

    def never_quantizes(self, module: str) -> bool:
        """Whether vLLM builds this module of a checkpoint without quantisation.

        Loaders also rename modules in code that cannot be read statically. The module is therefore identified with the
        path that shares the longest suffix with it, and then the most components. A tie counts as quantised.
        """
        renamed = f"{module}."
        for old, new in self.renames:
            renamed = renamed.replace(old, new, 1)
        spellings = [_components(module), _components(renamed)]
        spellings += [(*spellings[1][:-1], name) for group, name in self.fused.items() if spellings[0][-1] in group]

        def likeness(paths: frozenset[str]) -> tuple[int, int]:
            return max((_likeness(parts, _components(path)) for parts in spellings for path in paths), default=(0, 0))

        return likeness(self.unquantized) > likeness(self.quantized)


def read(folder: str | Path) -> dict[str, ServedModel]:
    """Describe every architecture in the model registry of the `vllm` package in `folder`."""
    source = _Source(Path(folder))
    return {architecture: _Walk(source).describe(model) for architecture, model in source.registry.items()}


def _components(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split(".") if part and not part.isdigit())


def _likeness(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[int, int]:
    suffix = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one[::-1], other[::-1], strict=False))))
    return (suffix, len({*one} & {*other})) if suffix else (0, 0)


class _Definition(NamedTuple):
    """A class, a function or the value of a constant, and the module in which its names are looked up."""

    module: str
    node: ast.AST


class _Source:
    """Resolves names across the modules of the package."""

    def __init__(self, folder: Path) -> None:
        self._root = folder.parent
        self._globals = cache(self._read_globals)
        self.lineage = cache(self._lineage)
        self.registry = dict(self._registered("_VLLM_MODELS"))

    def _registered(self, table_name: str) -> Iterator[tuple[str, _Definition]]:
        table = self.find(f"{_MODELS}.registry", table_name).node
        for architecture, entry in zip(table.keys, table.values, strict=True):
            if architecture is None:  # **_OTHER_MODELS, or aliases that are computed from them
                yield from self._registered(entry.id) if isinstance(entry, ast.Name) else ()
                continue
            module, name = ast.literal_eval(entry)
            model = self.find(module if module.startswith("vllm.") else f"{_MODELS}.{module}", name)
            if model is None:
                raise LookupError(f"vLLM's registry names {module}.{name}, which its source does not define.")
            yield architecture.value, model

    def _read_globals(self, module: str) -> dict[str, ast.AST | tuple[str, str]]:
        """Map each global name to its definition or its import. The last import wins, which is the one for CUDA."""
        base = self._root.joinpath(*module.split("."))
        path = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
        if not path.exists():
            return {}
        tree = ast.parse(path.read_bytes())
        package = path.parent.relative_to(self._root).parts
        names: dict[str, ast.AST | tuple[str, str]] = {}
        imports = [node for node in _nodes(tree) if isinstance(node, ast.ImportFrom)]
        for node in sorted(imports, key=lambda node: node.lineno):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            origin = ".".join(filter(None, (*parents, node.module)))
            names |= {alias.asname or alias.name: (origin, alias.name) for alias in node.names}
        statements = (each for node in tree.body for each in (node.body if isinstance(node, ast.If) else [node]))
        for node in statements:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                names[node.name] = node
            values = {target.id: value for target, value in _assignments(node) if isinstance(target, ast.Name)}
            names = names | values if node in tree.body else values | names
        return names

    def find(self, module: str, name: str) -> _Definition | None:
        found = self._globals(module).get(name)
        if isinstance(found, tuple):
            return None if found == (module, name) else self.find(*found)
        return found and _Definition(module, found)

    def _lineage(self, cls: _Definition) -> tuple[_Definition, ...]:
        """List a class and its base classes, each before its own bases."""
        classes = [cls]
        for base in cls.node.bases if isinstance(cls.node, ast.ClassDef) else [cls.node]:  # a class, or an alias
            for name in _uncalled_names(base) or sorted(_names(base)):  # as_embedding_model(LlamaForCausalLM)
                found = self.find(cls.module, name)
                if found and found != cls and not isinstance(found.node, ast.FunctionDef):
                    classes += self.lineage(found)
        return tuple(dict.fromkeys(classes[::-1]))[::-1]

    def member(self, classes: tuple[_Definition, ...], name: str) -> tuple[_Definition, _Definition] | None:
        """Find a method or a class attribute in the first class that has it. Return that class and the member."""
        for cls in classes:
            for node in getattr(cls.node, "body", ()):
                if isinstance(node, ast.FunctionDef) and node.name == name:
                    return cls, _Definition(cls.module, node)
                for target, value in _assignments(node):
                    if _text(target) == name:
                        return cls, _Definition(cls.module, value)
        return None


class _Frame(NamedTuple):
    """One call of a constructor, a method or a factory function."""

    function: _Definition
    instance: _Definition | None  # the class of `self`
    owner: _Definition | None  # the class that defines the method, after which `super()` continues
    path: tuple[str, ...]
    has_config: bool
    arguments: Mapping[str, list[_Definition]]  # classes passed by keyword, as in `layer_type=LlamaDecoderLayer`
    callers: tuple[_Definition, ...]


@dataclass
class _Walk:
    """Follows the constructors of one model."""

    source: _Source
    visited: dict[_Definition, None] = field(default_factory=dict)
    followed: set[tuple[object, ...]] = field(default_factory=set)
    paths: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def describe(self, model: _Definition) -> ServedModel:
        if any(cls.module.startswith(f"{_MODELS}.transformers") for cls in self.source.lineage(model)):
            return ServedModel(_TRACED_GROUPS, frozenset(), frozenset(), frozenset(), (), True)
        self._construct(model, _Frame(model, None, None, path=(), has_config=True, arguments={}, callers=()))
        tables = dict.fromkeys(table for each in self.visited for table in _with_its_tables(self.source, each))
        groups = [pair for table in tables for pair in _fused_groups(table.node)]
        fused = dict(sorted(groups, key=lambda pair: pair[1] != _FUSED_EXPERTS))  # the name of a Linear wins
        mapper = self.source.member(self.source.lineage(model), "hf_to_vllm_mapper")
        mappers = _with_its_tables(self.source, mapper[1]) if mapper else ()
        return ServedModel(
            fused={group: fused[group] for group in sorted(fused) if not any({*group} < {*other} for other in fused)},
            unquantized=frozenset(self.paths["unquantized"]),
            quantized=frozenset(self.paths["quantized"]),
            nested=frozenset(self.paths["nested"]),
            renames=tuple(rename for each in mappers for rename in _renames(each.node)),
            uses_transformers_backend=False,
        )

    def _construct(self, cls: _Definition, frame: _Frame) -> None:
        lineage = self.source.lineage(cls)
        if any(each.module == _LINEAR_MODULE and getattr(each.node, "name", None) == "LinearBase" for each in lineage):
            self._note("quantized" if frame.has_config else "unquantized", frame.path)
            return
        self.visited |= dict.fromkeys(lineage)
        if dispatcher := self.source.member(lineage[:1], "__new__"):  # it picks a class by the model's version
            for call in (node for node in _nodes(dispatcher[1].node) if isinstance(node, ast.Call)):
                for chosen in self._classes(call.func, frame._replace(function=dispatcher[1])):
                    if chosen != cls:
                        self._construct(chosen, frame)
        if found := self.source.member(lineage, "__init__"):
            self._run(frame._replace(function=found[1], instance=cls, owner=found[0]))

    def _note(self, kind: str, path: tuple[str, ...]) -> None:
        if path:
            self.paths[kind].add(".".join(path))

    def _run(self, frame: _Frame, *, is_factory: bool = False) -> None:
        """Follow a function's body. What a factory builds takes the path of the attribute that receives its result."""
        function = frame.function
        state = (function, frame.instance, frame.path, frame.has_config, is_factory, repr(frame.arguments))
        if state in self.followed or frame.callers.count(function) > 1:
            return
        self.followed.add(state)
        self.visited[function] = None
        reads_global_config = "get_current_vllm_config" in _names(function.node)
        frame = frame._replace(callers=(*frame.callers, function), has_config=frame.has_config or reads_global_config)
        for statement in _nodes(function.node):
            if is_factory and isinstance(statement, ast.Return) and statement.value:
                self._evaluate(statement.value, frame, frame.path)
            for target, value in _assignments(statement):
                if attribute := _own_attribute(target):
                    self._evaluate(value, frame, (*frame.path, attribute))
            if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
                container = isinstance(call.func, ast.Attribute) and _own_attribute(call.func.value)
                if container:  # self.layers.append(...)
                    for argument in call.args:
                        self._evaluate(argument, frame, (*frame.path, container))
                elif isinstance(call.func, ast.Attribute):  # super().__init__(...), or a method that adds modules
                    self._call(call, frame, frame.path, is_factory=False)

    def _evaluate(self, value: ast.AST, frame: _Frame, path: tuple[str, ...]) -> None:
        for expression in _with_its_locals(value, frame.function.node):
            for call in _nodes(expression):
                if isinstance(call, ast.Call):
                    self._call(call, frame, path, is_factory=True)

    def _call(self, call: ast.Call, frame: _Frame, path: tuple[str, ...], *, is_factory: bool) -> None:
        callee = _text(call.func)
        if callee.endswith("nn.Linear"):
            self._note("unquantized", path)
            return
        arguments = {word.arg: self._classes(word.value, frame) for word in call.keywords if word.arg}
        if any(word.arg is None for word in call.keywords):
            arguments = {**frame.arguments, **arguments}
        has_config = frame.has_config and _passes_config(call)
        inner = frame._replace(path=path, has_config=has_config, arguments=arguments)
        if callee == "init_vllm_registered_model":
            named = [self.source.registry[text] for text in _strings(call) if text in self.source.registry]
            if not named:
                self._note("nested", path)
            for model in named:
                self._construct(model, inner)
        elif method := self._method(call.func, frame):
            has_config = has_config if callee.endswith("__init__") else frame.has_config
            inner = inner._replace(owner=method[0], function=method[1], has_config=has_config)
            self._run(inner, is_factory=is_factory)
        elif is_factory:
            for cls in self._classes(call.func, frame):
                self._construct(cls, inner)
            function = self.source.find(frame.function.module, callee)
            if function and isinstance(function.node, ast.FunctionDef):
                self._run(inner._replace(function=function, instance=None, owner=None), is_factory=True)
            for local in _local_functions(frame.function.node):  # make_layers(count, get_layer)
                if local.name in _names(call) and call not in _nodes(local):
                    self._evaluate(local, frame, path)

    def _method(self, callee: ast.expr, frame: _Frame) -> tuple[_Definition, _Definition] | None:
        if not isinstance(callee, ast.Attribute) or frame.instance is None:
            return None
        receiver = _text(callee.value)
        classes = self.source.lineage(frame.instance)
        if receiver.startswith("super("):
            skipped = self.source.find(frame.function.module, receiver[len("super(") :].split(",")[0]) or frame.owner
            classes = classes[classes.index(skipped) + 1 :] if skipped in classes else ()
        elif receiver != "self":
            base = self.source.find(frame.function.module, receiver)
            classes = self.source.lineage(base) if base in classes else ()
        found = self.source.member(classes, callee.attr)
        return found if found and isinstance(found[1].node, ast.FunctionDef) else None

    def _classes(self, value: ast.expr, frame: _Frame) -> list[_Definition]:
        """List the classes that an expression may stand for: a name, an argument, or an entry of a table."""
        module, function = frame.function
        positional = zip(function.args.args[::-1], function.args.defaults[::-1], strict=False)
        keyword_only = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
        defaults = {parameter.arg: default for parameter, default in (*positional, *keyword_only) if default}
        found: list[_Definition] = []
        for expression in _with_its_locals(value, function):
            attribute = _own_attribute(expression)
            if attribute and frame.instance:
                member = self.source.member(self.source.lineage(frame.instance), attribute)
                found += self._named_classes(member[1]) if member else []
            for name in _uncalled_names(expression):
                found += frame.arguments.get(name) or self._named_classes(
                    _Definition(module, defaults.get(name, ast.Name(name)))
                )
        return list(dict.fromkeys(found))

    def _named_classes(self, value: _Definition) -> list[_Definition]:
        classes = []
        for name in _uncalled_names(value.node):
            found = self.source.find(value.module, name)
            if found and isinstance(found.node, ast.ClassDef):
                classes.append(found)
            elif found and isinstance(found.node, ast.Dict | ast.Name):
                classes += self._named_classes(found)
        return classes


@cache
def _nodes(tree: ast.AST) -> tuple[ast.AST, ...]:
    """List the nodes of a tree once, since hundreds of models share it."""
    return tuple(node for node in ast.walk(tree) if not isinstance(node, ast.expr_context))


_text = cache(ast.unparse)


def _assignments(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """List a statement's targets with its value. Of a tuple, only the last target counts, as `make_layers` needs."""
    if isinstance(node, ast.Assign):
        return [(each.elts[-1] if isinstance(each, ast.Tuple) else each, node.value) for each in node.targets]
    if isinstance(node, ast.AnnAssign | ast.AugAssign) and node.value:
        return [(node.target, node.value)]
    return []


def _own_attribute(node: ast.AST) -> str | None:
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if is_own else None


@cache
def _names(node: ast.AST) -> frozenset[str]:
    return frozenset(each.id for each in _nodes(node) if isinstance(each, ast.Name))


def _uncalled_names(node: ast.AST) -> list[str]:
    """List the names from which an expression selects, as in `A if x else B`, `TABLE[key]` or `TABLE.get(key)`."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.IfExp(_, one, other):
            return _uncalled_names(one) + _uncalled_names(other)
        case ast.Dict(_, values) | ast.BoolOp(_, values):
            return [name for value in values for name in _uncalled_names(value)]
        case ast.Subscript(table) | ast.Call(ast.Attribute(table, "get")) | ast.Call(ast.Name("dict"), [table]):
            return _uncalled_names(table)
    return []


def _strings(node: ast.AST) -> list[str]:
    return [each.value for each in _nodes(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]


@cache
def _locals(function: ast.AST) -> dict[str, list[ast.expr]]:
    """Map each local variable to the values that are assigned or appended to it."""
    values = defaultdict(list)
    for node in _nodes(function):
        for target, value in _assignments(node):
            if isinstance(target, ast.Name):
                values[target.id].append(value)
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "append" | "extend"), [value]):
                values[name].append(value)
    return dict(values)


@cache
def _local_functions(function: ast.AST) -> list[ast.FunctionDef]:
    return [node for node in _nodes(function)[1:] if isinstance(node, ast.FunctionDef)]


def _with_its_locals(value: ast.AST, function: ast.AST) -> list[ast.AST]:
    """List an expression, and the values of the local variables that it selects or puts in a container."""
    names = _uncalled_names(value)
    if isinstance(value, ast.Call) and _text(value.func).endswith(("Sequential", "ModuleList")):
        names = sorted(_names(value))
    values = [value]
    for name in names:  # the list grows as locals lead to other locals
        for each in _locals(function).get(name, ()):
            values.append(each)
            names += [other for other in _uncalled_names(each) if other not in names]
    return values


def _passes_config(call: ast.Call) -> bool:
    for word in call.keywords:
        if word.arg == "quant_config":
            return _text(word.value) != "None"
    if any(word.arg in (None, "vllm_config") for word in call.keywords):
        return True
    values = (*call.args, *(word.value for word in call.keywords))
    return any(isinstance(value, ast.Starred) or _text(value).endswith(_CONFIG_NAMES) for value in values)


@cache
def _with_its_tables(source: _Source, definition: _Definition) -> tuple[_Definition, ...]:
    """List a definition, and the tables of weight names that it takes from constants and from other classes."""
    tables = [definition]
    for node in _nodes(definition.node):
        found = None
        match node:
            case ast.Attribute(ast.Name(name), "packed_modules_mapping" | "hf_to_vllm_mapper" as attribute):
                cls = source.find(definition.module, name)
                member = cls and source.member(source.lineage(cls), attribute)
                found = member and member[1]
            case ast.Name(name) if "mapp" in name.lower():
                found = source.find(definition.module, name)
        if found and found != definition and not isinstance(found.node, ast.ClassDef):
            tables += _with_its_tables(source, found)
    return tuple(tables)


@cache
def _fused_groups(definition: ast.AST) -> list[tuple[tuple[str, ...], str]]:
    """Find the groups in each of the notations that vLLM's models use for them."""
    members = defaultdict(set)
    if isinstance(definition, ast.Dict):  # the value of a packed_modules_mapping
        definition = ast.Assign([ast.Name("packed_modules_mapping")], definition)
    for node in _nodes(definition):
        match node:
            case ast.Tuple([ast.Constant(str(fused)), ast.Constant(str(part)), ast.Constant(shard)]) if type(
                shard
            ) is int or shard in ("q", "k", "v"):
                members[fused].add(part)
            case ast.keyword("orig_to_new_stacked", ast.Dict(parts, targets)):
                for part, target in zip(parts, targets, strict=True):
                    if isinstance(part, ast.Constant) and _strings(target):
                        members[_strings(target)[0]].add(part.value)
            case ast.keyword("ckpt_names", ast.Tuple([ast.Constant(str(gate)), _, ast.Constant(str(up))])):
                members[_FUSED_EXPERTS] |= {gate, up} - {"gate_up_proj"}
            case ast.keyword("ckpt_gate_proj_name" | "ckpt_up_proj_name", ast.Constant(str(part))):
                members[_FUSED_EXPERTS] |= {part} - {"gate_up_proj"}
        for target, value in _assignments(node):
            if "packed_modules_mapping" not in _text(target):
                continue
            if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant):
                members[target.slice.value].update(_strings(value))
            for table in _nodes(value):
                for fused, parts in zip(table.keys, table.values, strict=True) if isinstance(table, ast.Dict) else ():
                    if isinstance(fused, ast.Constant) and fused.value != "experts":
                        members[fused.value].update(_strings(parts))
    groups = {fused: {_leaf(part) for part in parts} - {"", _leaf(fused)} for fused, parts in members.items()}
    return [(tuple(sorted(group)), _leaf(fused)) for fused, group in groups.items() if len(group) > 1]


def _leaf(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias").strip(".").rpartition(".")[2]


def _renames(mapper: ast.AST) -> Iterator[tuple[str, str]]:
    for node in _nodes(mapper):
        match node:
            case ast.keyword("orig_to_new_substr" | "orig_to_new_prefix", ast.Dict(olds, news)):
                for pair in zip(olds, news, strict=True):
                    match pair:
                        case ast.Constant(str(old)), ast.Constant(str(new)):
                            yield old, new
