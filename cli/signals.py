"""What a command does when it is told to stop."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mil2onnx.runtime import stoppable
from mil2onnx.stopping import STOP_SIGNALS, ending, is_main_thread

# `timeout` sends its signal twice in a row. One that comes this much later is a user who insists.
_INSISTING_SECONDS = 1.0


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """So that `kill`, `timeout` and a closed terminal clean up as Ctrl-C does."""
    if not is_main_thread():
        yield
        return
    raised_at: float | None = None

    def interrupt(*_: object) -> None:
        nonlocal raised_at
        now = time.monotonic()
        if ending.has_begun and ending.postponed_at is None:
            ending.postponed_at = now
        earlier = [moment for moment in (raised_at, ending.postponed_at) if moment is not None]
        if not earlier or now - max(earlier) > _INSISTING_SECONDS:
            raised_at = now
            raise KeyboardInterrupt

    ending.has_begun = False
    atexit.register(_leave_stopped_work)  # Registered first, so that it comes after every clean-up.
    # A signal that `nohup` or a shell's background job ignores stays ignored.
    caught = [number for number in STOP_SIGNALS if signal.getsignal(number) not in (None, signal.SIG_IGN)]
    before = {number: signal.signal(number, interrupt) for number in caught}
    try:
        yield
    finally:
        atexit.register(_ignore_signals)
        for number, handler in before.items():
            signal.signal(number, handler)
        ending.postponed_at = None


def _ignore_signals() -> None:
    """The command has said how it ended, and a signal while Python shuts down must not change its status."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _leave_stopped_work() -> None:
    """Python would wait for ONNX Runtime to finish the node, or the load, that it was stopped in."""
    if stoppable.is_busy():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1)
