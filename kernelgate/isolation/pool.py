"""A pool of child processes, each driven by a thread of this process."""

import concurrent.futures
import contextlib
import queue
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> object: ...


Child = TypeVar("Child", bound=_Closable)
Result = TypeVar("Result")


class Pool(Generic[Child], contextlib.AbstractContextManager[Any]):
    """Lends each task one of its `children`, such as sidecars, and closes them all at the end."""

    def __init__(self, children: Iterable[Child]) -> None:
        self._children, self._idle = list(children), queue.SimpleQueue[Child]()
        self._threads = concurrent.futures.ThreadPoolExecutor(max(1, len(self._children)))
        self._tasks: list[Future[Any]] = []
        self.closed = False
        """A task that loops should stop once this is set."""
        for child in self._children:
            self._idle.put(child)

    def submit(self, task: Callable[..., Result], *args: Any) -> Future[Result]:
        """Queues `task(child, *args)`. Tasks start in the order of their submission, as children become idle."""

        def run() -> Result:
            child = self._idle.get()
            try:
                return task(child, *args)
            finally:
                self._idle.put(child)

        self._tasks.append(future := self._threads.submit(run))
        return future

    def close(self) -> None:
        """Drops the tasks that haven't started, and ends the others by closing their children."""
        self.closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        while True:
            # A running task may start its child's process again.
            running = [task for task in self._tasks if not task.done()]
            with contextlib.ExitStack() as closing:
                for child in self._children:
                    closing.callback(child.close)
            if not running:
                return
            concurrent.futures.wait(running, timeout=0.1)

    def __exit__(self, *_: object) -> None:
        self.close()
