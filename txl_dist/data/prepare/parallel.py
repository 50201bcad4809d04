"""Maps a function over a long stream on all cores, in order and in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

ITEMS_BEFORE_WORKERS = 8  # a short stream is done before workers would have started

_function: Callable[[Any], Any]  # in a worker


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    items = iter(items)
    yield from map(function, islice(items, ITEMS_BEFORE_WORKERS))
    items = chain(ahead := list(islice(items, 1)), items)
    if not ahead or cores() == 1:
        yield from map(function, items)
        return
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores(), spawn, _start_worker, (function,)) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(_work, item))
            if len(pending) > 2 * cores():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the pool

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _work(item: Any) -> Any:
    return _function(item)
