"""Keeps a signal from cutting short the step that puts an output in place."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Windows has no SIGHUP, and only Windows has SIGBREAK.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]


def is_main_thread() -> bool:
    """Python handles signals in no other."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def held_back() -> Iterator[None]:
    """A signal to stop that arrives in this block takes effect when the block has ended."""
    arrived: list[int] = []
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS if is_main_thread()}
    # None stands for a handler that was not set from Python, and could not be put back.
    before = {number: handler for number, handler in before.items() if handler not in (None, signal.SIG_IGN)}
    try:
        for number in before:
            signal.signal(number, lambda number, _: arrived.append(number))
        yield
    finally:
        for number, handler in reversed(before.items()):  # Ctrl-C last, as its handler raises.
            signal.signal(number, handler)
        for number in dict.fromkeys(arrived):
            signal.raise_signal(number)


@dataclass
class _Ending:
    """From the moment that an output is in place until more work begins, it is too late to stop."""

    has_begun: bool = False
    postponed_at: float | None = None  # When a command's handler put off a signal because of that.


ending = _Ending()


def note_output_in_place() -> None:
    if is_main_thread():
        ending.has_begun = True


def note_more_work() -> None:
    """The last output was not the end, so a signal that was put off takes effect here."""
    if ending.has_begun and is_main_thread():
        ending.has_begun = False
        if ending.postponed_at is not None:
            ending.postponed_at = None
            raise KeyboardInterrupt
