"""`--match`: POSIX basic expressions, run by Python's `re`, which some of them would keep busy for years."""

from __future__ import annotations

import functools
import re
import signal
import threading
import warnings

from restride.errors import LayoutError

LONGEST_PATTERN = 8192
_MOST_SECONDS = 0.25  # of CPU time for one search, where microseconds are usual


def compiled(text: str) -> re.Pattern[str]:
    """In a basic expression, `(){}+?|` are plain unless a backslash comes first."""
    if len(text) > LONGEST_PATTERN:
        raise LayoutError(f"A pattern has at most {LONGEST_PATTERN} characters.")
    swapped = re.sub(r"\\?[(){}+?|]", lambda found: found[0][1:] or f"\\{found[0]}", text)
    for name, members in (("digit", "0-9"), ("alpha", "a-zA-Z"), ("alnum", "a-zA-Z0-9"), ("space", r"\s")):
        swapped = swapped.replace(f"[:{name}:]", members)
    try:
        with warnings.catch_warnings(action="ignore"):  # of what later Pythons may make of `[[`
            return re.compile(re.sub(r"^\*", r"\\*", swapped))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise LayoutError(f"It is no regular expression: {error}.") from None


@functools.lru_cache(maxsize=256)
def matches(pattern: re.Pattern[str], command: str) -> bool:
    """Only a signal can stop a search, so the limit holds only in the main thread."""
    if not (pattern.pattern and hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()):
        return bool(pattern.search(command))

    def give_up(*_: object) -> None:
        raise LayoutError("--match takes too long over one problem. Use fewer stars, and none around another.")

    usual = signal.signal(signal.SIGVTALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
        return bool(pattern.search(command))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
