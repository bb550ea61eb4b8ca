"""Run calls that may crash or hang in another process, one at a time, against a deadline."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self, TypeVar

Result = TypeVar("Result")

_SECONDS_TO_DIE = 5


class CallFailedError(Exception):
    """A call raised, crashed its process, or took longer than one call may."""


class OutOfTimeError(Exception):
    """The deadline of the whole run came before a call finished, or no more calls can be made."""


class Worker:
    """A process that is replaced after any failure, which leaves a device's state suspect.

    Only the worker touches the device, and the old one is gone before a new one starts.

    Args:
        seconds: The time for all calls together.
        patience: The time for any one call.
    """

    def __init__(self, seconds: float, patience: float) -> None:
        self._deadline, self._patience = time.monotonic() + seconds, patience
        self._running: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(self, function: Callable[..., Result], *args: object) -> Result:
        """``function(*args)`` in the worker. The function, arguments and result must pickle."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise OutOfTimeError
        connection = self._connect()
        try:
            connection.send((function, args))
            answered = connection.poll(min(left, self._patience))
            result, failure = connection.recv() if answered else (None, "timed out")
        except (EOFError, OSError):
            answered, result, failure = True, None, "the process died"
        if failure is None:
            return result  # type: ignore[return-value]
        self._stop()
        if not answered and left < self._patience:
            raise OutOfTimeError
        raise CallFailedError(failure)

    def _connect(self) -> Connection:
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
        return self._running[1]

    def _stop(self) -> None:
        if self._running is None:
            return
        (process, connection), self._running = self._running, None
        connection.close()
        process.kill()
        process.join(_SECONDS_TO_DIE)
        if process.is_alive():  # stuck in the driver, and so still on the card
            self._deadline = 0


def _exit_with_parent() -> None:
    """Free the device if the parent is killed while a call hangs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(connection: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        try:
            function, args = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(*args), None))
        except Exception as error:
            connection.send((None, " ".join(f"{type(error).__name__}: {error}".split())[:300]))
