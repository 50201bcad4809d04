"""Messages, which go to the `txl_dist` logger; results and progress bars. Only rank 0 prints."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from txl_dist.errors import TxlError, as_run_error
from txl_dist.urls import without_credentials

SECONDS_BETWEEN_PLAIN_LINES = 10.0

log = logging.getLogger("txl_dist")
_muted = False


def _hide_credentials(record: logging.LogRecord) -> bool:
    record.msg = without_credentials(record.getMessage())
    record.args = ()
    return True


log.addFilter(_hide_credentials)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        # A rank whose launcher died has lost its pipes, and must still live to save.
        with suppress(OSError):
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    """Sets up logging for the `txl` command. A Python program sets up its own."""
    log.handlers = [_StderrHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)


def mute() -> None:
    """Drops all output but errors, as every rank but 0 does."""
    global _muted
    _muted = True
    log.setLevel(logging.ERROR)


@contextmanager
def survived(consequence: str) -> Iterator[None]:
    """A block whose error is only a warning. If it holds collectives, it must share its errors."""
    try:
        with as_run_error("It"):
            yield
    except TxlError as error:
        log.warning(f"{consequence} {error}")


def result(text: str, end: str = "\n") -> None:
    """What the command was asked for, on standard output."""
    if not _muted:
        print(text, end=end, flush=True)


def table(title: str, rows: Sequence[Mapping[str, object]], decimals: int = 2) -> None:
    """A result with one line for each row. The first row's keys are the headings."""
    from rich import box, console, table, text

    def cell(value: object) -> text.Text:
        if isinstance(value, bool):
            return text.Text("yes" if value else "no")
        if isinstance(value, float):
            return text.Text(f"{value:,.{decimals if abs(value) < 10**decimals else 0}f}")
        return text.Text(f"{value:,}" if type(value) is int else str(value))

    drawn = table.Table(box=box.SIMPLE_HEAD)
    for name, value in rows[0].items():
        words = name.replace("_per_", "/").replace("_", " ").replace("mib", "MiB")
        heading = text.Text(name if "." in name else words)  # a config key stays as it is typed
        drawn.add_column(
            heading, overflow="fold", justify="left" if isinstance(value, str) else "right"
        )
    for row in rows:
        drawn.add_row(*map(cell, row.values()))
    result(title)
    console.Console(quiet=_muted, width=None if sys.stdout.isatty() else 160).print(drawn)


class Progress:
    """Prints a plain line now and then, for log files."""

    def __init__(self, label: str, total: int, done: int = 0, lines: bool = True) -> None:
        self._prints = lines
        self.label = label
        self.total = total
        self.done = done
        self.note = ""
        self._done_at_start = done
        self._started = self._shown = time.monotonic()

    def advance(self, amount: int = 1, note: str | None = None) -> None:
        self.done += amount
        if note is not None:
            self.note = note
        if self._prints:
            self._show()

    def _show(self) -> None:
        now = time.monotonic()
        if now - self._shown < SECONDS_BETWEEN_PLAIN_LINES or self.done == self._done_at_start:
            return
        self._shown = now
        rate = (self.done - self._done_at_start) / (now - self._started)
        left = timedelta(seconds=round(max(self.total - self.done, 0) / rate))
        parts = [f"{self.label} {self.done:,}/{self.total:,}", self.note, f"{left} left"]
        log.info("  ".join(filter(None, parts)) if self.total else f"{self.label} {self.done:,}")


class _Bar(Progress):
    """Draws a live bar, for terminals."""

    def __init__(self, label: str, total: int, done: int) -> None:
        from rich import console, progress

        super().__init__(label, total, done)
        self.display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.completed:,}" + "/{task.total:,}" * bool(total)),
            progress.TextColumn("{task.fields[note]}", markup=False),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            speed_estimate_period=300,
        )
        self._task = self.display.add_task(label, total=total or None, completed=done, note="")

    def _show(self) -> None:
        self.display.update(self._task, completed=self.done, note=self.note)


@contextmanager
def progress(label: str, total: int, done: int = 0, lines: bool = True) -> Iterator[Progress]:
    """A bar on a terminal. Elsewhere it prints `lines`, unless the caller prints its own.

    A `total` of 0 is one that is not known.
    """
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield Progress(label, total, done, lines)
        return
    bar = _Bar(label, total, done)
    bar.display.start()
    try:
        yield bar
    finally:
        with suppress(OSError):  # the terminal may have hung up
            bar.display.stop()
