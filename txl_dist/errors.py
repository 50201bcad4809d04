"""Errors that reach the user as one message, with no traceback."""

import difflib
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from txl_dist.urls import without_credentials

EXIT_STOPPED = 75  # EX_TEMPFAIL: the run saved and exited, and the same command continues it


class TxlError(Exception):
    """The base of all errors that txl_dist reports. Its message names the cause and the fix."""

    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(without_credentials(message))


class UserError(TxlError):
    """Something is wrong with the command, the config or an input file."""

    exit_status = 2


class DamagedError(UserError):
    """A file that txl_dist wrote is missing, cut short or changed."""


class MissingExtraError(UserError, ImportError):
    """An optional library is not installed."""


class RunError(TxlError):
    """The input was fine but the work cannot go on: a full disk, a diverged model."""


class StoppedError(TxlError):
    """A stop request ended the wait for something."""

    exit_status = EXIT_STOPPED


class FinalError(RunError):
    """A restart would only repeat it. A script that restarts runs can ask for another status."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if os.environ.get("TXL_MARK_FINAL_ERRORS"):
            self.exit_status = 3


@contextmanager
def as_run_error(what: str) -> Iterator[None]:
    """A block whose every error becomes a `TxlError`, which the ranks can share and survive."""
    try:
        yield
    except TxlError:
        raise
    except OSError as error:
        raise explain_os_error(error) from error
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename}:{frame.lineno}"
        raise RunError(f"{what} failed ({one_line(error)}, at {place}).") from error


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """A block of imports that only `pip install 'txl_dist[EXTRA]'` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error}. Install it with: pip install 'txl_dist[{extra}]'"
        ) from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the closest choice, or all of them if none is close."""
    options = list(choices)
    close = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(options)}."


def one_line(error: Exception) -> str:
    """Another library's error, short enough to quote in a message."""
    first, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, torch's host allocator or a GPU ran out."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and "can't allocate" in str(error)


def explain_os_error(error: OSError) -> TxlError:
    """Blame a wrong path on the user, and anything else on the machine."""
    message = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    wrong_path = (
        FileNotFoundError,
        FileExistsError,
        IsADirectoryError,
        NotADirectoryError,
        PermissionError,
    )
    return UserError(message) if isinstance(error, wrong_path) else RunError(message)
