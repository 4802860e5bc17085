"""The public surface as a set of lines: every name, argument, default, member, command and flag."""

import inspect

import typer

import restride as rs
from restride.cli import app


def surface():
    named = {name: getattr(rs, name) for name in rs.__all__}
    named |= {f"testing.{name}": getattr(rs.testing, name) for name in rs.testing.__all__}
    return {line for name, value in named.items() for line in _of(name, value)} | {
        *_of_command("restride", typer.main.get_command(app))
    }


def _of(name, value):
    yield name
    if inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{name} is {base.__name__}" for base in value.__mro__)
    elif callable(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}: {each.name}{default})"
    if value in (rs.Layout, rs.Tensor, rs.Quantized):
        for member in (member for member in dir(value) if not member.startswith("_")):
            yield from _of(f"{name}.{member}", getattr(value, member))


def _of_command(name, command):
    yield from (f"{name} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts))
    for word, each in getattr(command, "commands", {}).items():
        yield from _of_command(f"{name} {word}", each)
