"""How work stops on Ctrl-C and other signals: at once, but never with an output half in place.

Python runs a signal's handler only once the main thread is back from native code. Work that may take long
therefore gets a thread of its own, while the main thread waits and can be interrupted at once. That would
be slow for a small model, so quick work stays in the main thread, and a watcher ends it if a signal comes.
"""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

T = TypeVar("T")
Stop = Callable[[], None]  # Asks the work to end soon. Any thread may call it.

# Windows has no SIGHUP, and only Windows has SIGBREAK.
_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]
_POLL_SECONDS = 0.05  # On Windows, a signal does not end a wait.
# `timeout` sends its signal twice in a row. One that comes this much later is a user who insists.
_INSISTING_SECONDS = 1.0
_NO_DESCRIPTOR = -1


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _handled_by(handler: Callable[..., None]) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in _SIGNALS if _is_main_thread()}
    # What `nohup` ignores stays ignored. None is a handler that Python did not set, and cannot put back.
    before = {number: other for number, other in before.items() if other not in (None, signal.SIG_IGN)}
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, other in reversed(before.items()):  # Ctrl-C last, as its handler raises.
            signal.signal(number, other)


class _CommandHandler:
    """Raises KeyboardInterrupt, unless the command's output is in place and it has only to say so."""

    def __init__(self) -> None:
        self.is_finishing = self.has_put_off_a_signal = False
        self._last_signal: float | None = None

    def __call__(self, *_: object) -> None:
        now = time.monotonic()
        if self.is_finishing and not self.has_put_off_a_signal:
            self.has_put_off_a_signal, self._last_signal = True, now
        elif self._last_signal is None or now - self._last_signal > _INSISTING_SECONDS:
            self._last_signal = now
            raise KeyboardInterrupt


def _command_handler() -> _CommandHandler | None:
    handlers = map(signal.getsignal, _SIGNALS if _is_main_thread() else ())
    return next((each for each in handlers if isinstance(each, _CommandHandler)), None)


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Makes `kill`, `timeout` and a closed terminal clean up as Ctrl-C does. It is for a whole program."""
    atexit.register(_leave_stopped_work)  # Registered first, so that it comes after every clean-up.
    try:
        with _handled_by(_CommandHandler()):
            yield
    finally:
        atexit.register(_ignore_signals)


@contextmanager
def uninterrupted(publishes: bool = False) -> Iterator[None]:
    """Holds signals back until the block ends. If it `publishes` an output, a command may finish too."""
    arrived: list[int] = []
    command = _command_handler()
    try:
        with _handled_by(lambda number, _: arrived.append(number)):
            yield
            if command and publishes:
                command.is_finishing = True
    finally:
        for number in dict.fromkeys(arrived):
            signal.raise_signal(number)


def stop_if_asked() -> None:
    """Lets a signal that was put off take effect. Call it before work that may follow an output."""
    if (command := _command_handler()) and command.is_finishing:
        command.is_finishing = False
        if command.has_put_off_a_signal:
            command.has_put_off_a_signal = False
            raise KeyboardInterrupt


class _Worker(threading.Thread, Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(name="mil2onnx", daemon=True)
        self._work = [work]
        self.results: list[T] = []
        self.errors: list[BaseException] = []
        self.is_busy = True
        self.unfinished = threading.Lock()  # An interrupted Thread.join takes the thread for finished.
        self.unfinished.acquire()

    def run(self) -> None:
        try:
            self.results.append(self._work.pop()())
        except BaseException as error:
            self.errors.append(error)
        finally:
            self.is_busy = False
            self.unfinished.release()


def run_aside(work: Callable[[], T], stop: Stop) -> T:
    """Does long work in a thread. If a signal's handler raises, so does this, and `work` may linger."""
    if not _is_main_thread():
        return work()
    worker = _Worker(work)
    try:
        if not _has_started(worker):
            return work()
        while not worker.unfinished.acquire(timeout=_POLL_SECONDS):
            pass
    except BaseException:
        stop()
        raise
    if worker.errors:
        raise worker.errors.pop()
    return worker.results.pop()


class _Watcher(threading.Thread):
    """Hears of each signal as it arrives, as Python writes its number to `descriptor`."""

    def __init__(self) -> None:
        super().__init__(name="mil2onnx", daemon=True)
        self.stop: Stop | None = None
        self.other = _NO_DESCRIPTOR  # Where the numbers went before. An event loop waits for them there.
        self._reader, self._writer = socket.socketpair()  # Windows takes only a socket.
        self._writer.setblocking(False)
        self.descriptor = self._writer.fileno()
        _has_started(self)

    def run(self) -> None:
        self._reader.setblocking(True)
        with suppress(OSError):
            while numbers := self._reader.recv(64):
                if stop := self.stop:
                    stop()
                # On Windows it would be a socket, and no event loop takes signals from one there.
                if self.other not in (_NO_DESCRIPTOR, self.descriptor) and os.name != "nt":
                    with suppress(OSError):
                        os.write(self.other, numbers)


def run_watched(work: Callable[[], T], stop: Stop) -> T:
    """Does quick work in this thread. Any signal with a handler in Python stops it, even a harmless one."""
    if not _is_main_thread():
        return work()
    watcher = next((each for each in threading.enumerate() if isinstance(each, _Watcher)), None) or _Watcher()
    watcher.stop, watcher.other = stop, signal.set_wakeup_fd(watcher.descriptor)
    try:
        return work()
    finally:
        signal.set_wakeup_fd(watcher.other)
        watcher.stop = None


def _has_started(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:  # Python is shutting down, or the system has no more threads.
        return False
    return True


def _has_stopped_work() -> bool:
    return any(
        isinstance(each, _Worker) and each.is_alive() and each.is_busy for each in threading.enumerate()
    )


@atexit.register  # A thread that is still in ONNX Runtime when Python shuts down can crash the process.
def wait_for_stopped_work() -> None:
    """Waits for work that goes on in the background. For any thread but the main one, that may be a call."""
    while _is_main_thread() and _has_stopped_work():
        time.sleep(_POLL_SECONDS)


def _leave_stopped_work() -> None:
    """Exits without waiting for ONNX Runtime to finish the node, or the load, that it was stopped in."""
    if _has_stopped_work():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1)


def _ignore_signals() -> None:
    """Keeps a signal while Python shuts down from changing the status that the command has ended with."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
