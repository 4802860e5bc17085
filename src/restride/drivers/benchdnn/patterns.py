"""`--match`: POSIX basic expressions, run by Python's `re`, which some of them would keep busy for years."""

from __future__ import annotations

import functools
import re
import signal
import threading

from restride.errors import LayoutError

LONGEST_PATTERN = 8192
_MOST_SECONDS = 0.25  # of CPU time for one search, where microseconds are usual
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_TOKEN = re.compile(r"\[(?P<negation>\^?)(?P<members>\]?(?:\[:\w+:\]|[^\]])*)(?P<end>\]?)|\\?.", re.DOTALL)
_MEMBER = re.compile(r"\[:(?P<name>\w+):\]|(?P<first>.)(?:-(?P<last>.))?", re.DOTALL)


def compiled(text: str) -> re.Pattern[str]:
    """Translate a basic expression to Python's syntax, and compile it."""
    if len(text) > LONGEST_PATTERN:
        raise LayoutError(f"A pattern has at most {LONGEST_PATTERN} characters.")
    if r"\(\?" in text:
        raise LayoutError(r"It is no regular expression: \? has nothing to repeat after \(.")
    try:
        return re.compile(re.sub(r"^\*", r"\\*", _TOKEN.sub(_translated_token, text)))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise LayoutError(f"It is no regular expression: {error}.") from None


def _translated_token(token: re.Match[str]) -> str:
    """In a basic expression, `(){}+?|` are plain characters unless a backslash comes first."""
    if token["members"] is not None:
        return f"[{token['negation']}{_MEMBER.sub(_translated_member, token['members'])}{token['end']}"
    if token[0][-1] in "(){}+?|":
        return token[0][1:] or f"\\{token[0]}"
    return token[0]


def _translated_member(member: re.Match[str]) -> str:
    """Every character in brackets is literal. Escaping them also keeps `re` from warning of `[[` and `&&`."""
    if member["name"] is None:
        return "-".join(re.escape(end) for end in member.group("first", "last") if end)
    if member["name"] not in _CLASSES:
        raise re.error(f"{member[0]} is not a character class")
    return _CLASSES[member["name"]]


@functools.lru_cache(maxsize=256)
def matches(pattern: re.Pattern[str], command: str) -> bool:
    """Only a signal can stop a search, so the limit holds only in the main thread."""
    if not (pattern.pattern and hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()):
        return bool(pattern.search(command))

    def give_up(*_: object) -> None:
        raise LayoutError("--match takes too long over one problem. Use fewer stars, and none around another.")

    handler = signal.signal(signal.SIGVTALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
    try:
        return bool(pattern.search(command))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, handler)
