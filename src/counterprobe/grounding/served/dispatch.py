"""Keeping a number of requests in flight, in an order that suits the server's prefix cache."""

import heapq
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import count
from typing import Any

Call = tuple[Future[Any], Callable[[], Any]]


class Dispatcher:
    """Runs groups of calls, the oldest group first. A group's calls share an image.

    The first goes alone, so that the others find the image in the cache. They then go together,
    or `in_turn` for a server whose slots each have a cache of their own.
    """

    def __init__(self, concurrency: int, *, in_turn: bool) -> None:
        self._concurrency, self._in_turn = concurrency, in_turn
        self._ready: list[tuple[int, int, Call, Sequence[Call]]] = []
        self._numbers, lock = count(), threading.Lock()
        self._work, self._room = threading.Condition(lock), threading.Condition(lock)
        self._failure: BaseException | None = None
        self._senders = 0

    def submit(self, calls: Sequence[Call], *, together: bool = False) -> None:
        with self._work:
            self._release(next(self._numbers), calls, together)

    def wait_for_room(self) -> None:
        """Until the senders are about to run out, so that little is ever half done."""
        with self._room:
            self._room.wait_for(lambda: len(self._ready) < self._concurrency)

    def stop(self, failure: BaseException) -> None:
        """Every call that has not begun ends with this."""
        self._failure = self._failure or failure

    def _release(self, group: int, calls: Sequence[Call], together: bool) -> None:
        entries = [(call, ()) for call in calls] if together else [(calls[0], calls[1:])]
        for call, later in entries:
            heapq.heappush(self._ready, (group, next(self._numbers), call, later))
            if self._senders < self._concurrency:
                self._senders += 1
                # Ctrl-C must not wait for a slow answer.
                threading.Thread(target=self._send, daemon=True).start()
        self._work.notify(len(entries))

    def _send(self) -> None:
        group = 0
        later: Sequence[Call] = ()
        while True:
            with self._work:
                if later:
                    self._release(group, later, not self._in_turn)
                if not self._work.wait_for(lambda: self._ready, timeout=2):
                    self._senders -= 1
                    return
                group, _, (future, call), later = heapq.heappop(self._ready)
                self._room.notify()
            try:
                if self._failure:
                    raise self._failure
                future.set_result(call())
            # Whoever waits for the answer raises it.
            except BaseException as failure:
                self.stop(failure)
                future.set_exception(self._failure)
