"""Reading ahead on threads.

Pillow decodes and resizes without the GIL, so threads keep up with a GPU and need neither shared
memory nor a picklable data set.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_ahead(
    read: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int | None = None,
    ahead: int = 64,
) -> Iterator[Result]:
    """`map(read, items)`, holding at most `ahead` results. Without workers it is just that."""
    if workers == 0:
        yield from map(read, items)
        return
    pool = ThreadPoolExecutor(workers or min(16, os.cpu_count() or 1))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
