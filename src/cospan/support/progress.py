"""Progress on standard error: a bar on a terminal, a line in a notebook, and in a log only a status."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SECONDS_LIVE, _SECONDS_LOGGED = 0.2, 10.0


class Bar:
    """It appears at the first report after `delay` seconds, so that short work pays nothing for it."""

    def __init__(self, stack: ExitStack, delay: float) -> None:
        self._stack, self._due = stack, time.monotonic() + delay
        self._progress: Any = None
        self._width = 0

    def begin(self, stage: str, total: object = None, done: int = 0) -> None:
        """A total that is not a number is one that the run itself decides."""
        self._stage, self._total, self._done = stage, total if isinstance(total, int) else None, done
        self.advance(0)

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._progress is None and time.monotonic() >= self._due:
            self._show_line() if "ipykernel" in sys.modules else self._open()
        if self._progress is not None:
            self._progress.update(
                self._task, description=self._stage, total=self._total, completed=self._done
            )

    def _open(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        bar = Progress(console=console, transient=True, disable=not console.is_terminal)
        self._progress = self._stack.enter_context(bar)
        self._task = bar.add_task(self._stage, total=self._total, completed=self._done)

    def _show_line(self) -> None:
        """A notebook has one line, which is rewritten and at last wiped."""
        if not self._width:
            self._stack.callback(
                lambda: print(f"\r{'':{self._width}}", end="\r", file=sys.stderr, flush=True)
            )
        line = f"{self._stage}  {self._done:,}" + (f" of {self._total:,}" if self._total else "")
        self._due, self._width = time.monotonic() + _SECONDS_LIVE, max(self._width, len(line))
        print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)


@contextmanager
def progress_bar(stage: str, total: object = None, delay: float = 2.0) -> Iterator[Bar]:
    with ExitStack() as stack:
        bar = Bar(stack, delay)
        bar.begin(stage, total)
        yield bar


@contextmanager
def status_bar(status: Callable[[], str], total: int | None, done: int = 0) -> Iterator[Callable[[], None]]:
    """Gives what to call after each unit of work. The last status stays, with the time taken.

    A terminal has a bar beside the status, a notebook has one line rewritten, and a log gets one at times.
    """
    is_terminal, is_notebook = sys.stderr.isatty(), "ipykernel" in sys.modules
    pause = _SECONDS_LIVE if is_terminal or is_notebook else _SECONDS_LOGGED
    started, width = time.monotonic(), 0
    due = started + pause

    def show(end: str) -> None:
        nonlocal width
        line = f"{status()}  {time.monotonic() - started:.1f} s".ljust(width)
        width = len(line) if is_notebook else 0
        print("\r" if is_notebook else "", line, sep="", end=end, file=sys.stderr, flush=True)

    def advance() -> None:
        nonlocal done, due
        done += 1
        if time.monotonic() >= due:
            due = time.monotonic() + pause
            if is_terminal:
                bar.begin(status(), total, done)
            else:
                show("" if is_notebook else "\n")

    try:
        with ExitStack() as stack:
            bar = Bar(stack, 0)
            yield advance
    finally:
        show("\n")
