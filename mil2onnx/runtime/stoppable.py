"""Lets a signal stop ONNX Runtime.

Python runs a signal's handler only once the main thread is back from native code. Work that may take long
therefore gets a thread of its own, while the main thread waits and can be interrupted at once. That would
be slow for a small model, so quick work stays in the main thread, and a watcher ends it if a signal comes.
"""

import atexit
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from mil2onnx.stopping import is_main_thread

T = TypeVar("T")
Stop = Callable[[], None]  # Asks the work to end soon. Any thread may call it.

_POLL_SECONDS = 0.05  # On Windows, a signal does not end a wait.
_NO_DESCRIPTOR = -1
_busy: set[int] = set()  # The threads that work for `run_aside`.


def run_aside(work: Callable[[], T], stop: Stop) -> T:
    """If a signal's handler raises, so does this, and `work` may go on for a while in the background."""
    if not is_main_thread():
        return work()
    results: list[T] = []
    errors: list[BaseException] = []
    unfinished = threading.Lock()  # An interrupted Thread.join takes the thread for finished.
    unfinished.acquire()

    def run() -> None:
        _busy.add(threading.get_ident())
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            _busy.discard(threading.get_ident())
            unfinished.release()

    try:
        if not _started(run):
            return work()
        while not unfinished.acquire(timeout=_POLL_SECONDS):
            pass
    except BaseException:
        stop()
        raise
    if errors:
        raise errors.pop()
    return results.pop()


def run_watched(work: Callable[[], T], stop: Stop) -> T:
    """Any signal that has a handler in Python stops the work, even if that handler does not raise."""
    if not is_main_thread():
        return work()
    watcher = _watcher()
    watcher.stop, watcher.other = stop, signal.set_wakeup_fd(watcher.descriptor)
    try:
        return work()
    finally:
        signal.set_wakeup_fd(watcher.other)
        watcher.stop = None


def is_busy() -> bool:
    return bool(_busy)


@atexit.register  # A thread that is still in ONNX Runtime when Python shuts down can crash the process.
def wait_for_stopped_work() -> None:
    """Only the main thread waits. For any other, the work in the background may be a call that goes on."""
    while _busy and is_main_thread():
        time.sleep(_POLL_SECONDS)


class _Watcher:
    """A thread that hears of each signal as it arrives, as Python writes its number to `descriptor`."""

    def __init__(self) -> None:
        self.stop: Stop | None = None
        self.other = _NO_DESCRIPTOR  # Where the numbers went before. An event loop waits for them there.
        self._reader, self._writer = socket.socketpair()  # Windows takes only a socket.
        self._writer.setblocking(False)
        self.descriptor = self._writer.fileno()
        _started(self._watch)

    def _watch(self) -> None:
        self._reader.setblocking(True)
        with suppress(OSError):
            while numbers := self._reader.recv(64):
                if stop := self.stop:
                    stop()
                # On Windows it would be a socket, and no event loop takes signals from one there.
                if self.other not in (_NO_DESCRIPTOR, self.descriptor) and os.name != "nt":
                    with suppress(OSError):
                        os.write(self.other, numbers)


@functools.cache
def _watcher() -> _Watcher:
    return _Watcher()


def _started(target: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=target, name="mil2onnx", daemon=True).start()
    except RuntimeError:  # Python is shutting down, or the system has no more threads.
        return False
    return True


def _forget_threads() -> None:
    _watcher.cache_clear()
    _busy.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
