"""A process that can be stopped at a deadline, and replaced after a fault on the card."""

import multiprocessing
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil


class JobError(Exception):
    """Says in a line why a job did not finish."""

    def __init__(self, reason: str, timed_out: bool) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


class Worker:
    def __init__(self) -> None:
        self._process: Any = None

    def results(self, job: Callable[[], Iterable[Any]], seconds: float) -> Iterator[Any]:
        """What `job()` yields in the worker, for at most so long."""
        deadline, timed_out = time.monotonic() + seconds, False
        if self._process is None:
            self._start()
        try:
            self._pipe.send(job)
            while self._pipe.poll(max(deadline - time.monotonic(), 0)):
                kind, content = self._pipe.recv()
                if kind == "finished":
                    return
                if kind == "failed":
                    break
                yield content
            else:
                content, timed_out = f"not finished in {seconds:.0f} s", True
        except (EOFError, ConnectionError):
            self._process.join(1)
            content = f"the process died, with the status {self._process.exitcode}"
        self.close(patience=0)
        raise JobError(content, timed_out)

    def close(self, patience: float = 3) -> None:
        """An idle worker ends by itself within `patience` seconds."""
        process, self._process = self._process, None
        if process is None:
            return
        # Compilers start processes of their own.
        family = []
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
        self._pipe.close()
        process.join(patience)
        for member in [process, *family]:
            with suppress(psutil.Error):
                member.kill()
        process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=[far_end])
        self._process.start()
        far_end.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops this process.
    with suppress(EOFError):
        while job := pipe.recv():
            try:
                for result in job():
                    pipe.send(("result", result))
                pipe.send(("finished", None))
            except Exception as error:
                traceback.print_exc()
                pipe.send(("failed", f"{type(error).__name__}: {error}".splitlines()[0]))
