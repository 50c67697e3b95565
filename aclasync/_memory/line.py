"""The one line in which tasks, commands and new scopes wait for memory.

Requests are tried in the order of their priorities and ranks. One that must wait lets later ones
pass, unless they are of its group, or memory is being moved to make room for it.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Hashable
from typing import TypeAlias

from .._engine.dispatch import Dispatcher
from .requests import Request

# This gives a request what it wants, or its error, and says whether the wait is over. It may also
# move the request to another group.
Attempt: TypeAlias = Callable[[Request], bool]
_Entry: TypeAlias = tuple[tuple[float, ...], int, Request, Attempt]


class Line:
    """``is_moving`` says whether memory is on its way to the host, the pool or the driver.

    ``afterwards`` is called after a pass that met no claim, unless another was due already. It says
    whether it wants one more once a call has ended.
    """

    def __init__(
        self, dispatcher: Dispatcher, is_moving: Callable[[], bool], afterwards: Callable[[], bool]
    ) -> None:
        self.groups: dict[Hashable, list[_Entry]] = {}  # Each is a heap.
        self.is_claimed = False  # Nobody may take memory without standing in line.
        # Room is being made for a request that this pass has tried. No tensor may then come back
        # ahead of need, since that request would only send it away again.
        self.has_claimant = False
        self._dispatcher = dispatcher
        self._is_moving = is_moving
        self._afterwards = afterwards
        self._of_items: dict[Request, None] = {}
        self._arrivals = itertools.count()
        self._will_serve = False
        self._is_serving = False

    def join(self, request: Request, attempt: Attempt) -> None:
        """Put a request in line, and serve that. The request may then have stopped waiting."""
        request.is_waiting = True
        request.rank = request.rank or (self._dispatcher.order.context.latest,)
        if request.asker.item() is not None:
            self._of_items[request] = None
        self._add((_place_of(request), next(self._arrivals), request, attempt))
        self._serve()

    def leave(self, request: Request) -> None:
        if request.is_waiting:
            self._end_wait(request)
            self.look_again()

    def _end_wait(self, request: Request) -> None:
        request.is_waiting = False
        self._of_items.pop(request, None)

    def of_items(self) -> Collection[Request]:
        """Return the requests of streams' items and of jobs."""
        return self._of_items

    def first(self, group: Hashable) -> Request | None:
        return None if (entry := self._head(group)) is None else entry[2]

    def look_again(self) -> None:
        """Have the line served once the caller, who may free more, has finished."""
        if not self._will_serve and (self.groups or self._dispatcher.is_observed):
            self._will_serve = True
            self._dispatcher.soon(self._serve_as_posted)

    def _add(self, entry: _Entry) -> None:
        heapq.heappush(self.groups.setdefault(entry[2].group, []), entry)

    def _head(self, group: Hashable) -> _Entry | None:
        entries = self.groups.get(group)
        while entries and not entries[0][2].is_waiting:
            heapq.heappop(entries)
        if entries:
            return entries[0]
        self.groups.pop(group, None)
        return None

    def _serve_as_posted(self) -> None:
        self._will_serve = False
        self._serve()

    def _serve(self) -> None:
        if self._is_serving:
            self.look_again()
            return
        dispatcher = self._dispatcher
        with dispatcher.paused():  # No command starts, and so takes memory, in the middle.
            self._is_serving = True
            try:
                another_is_due = self._will_serve
                is_watched = self._try_heads() or another_is_due
                if not (another_is_due or self.is_claimed) and dispatcher.order.loss is None:
                    is_watched |= self._afterwards()
            finally:
                self._is_serving = False
            dispatcher.is_observed = is_watched
            if is_watched:
                dispatcher.mark_all()

    def _try_heads(self) -> bool:
        """Try the first of each group until none gets on. Say whether any watches calls."""
        self.is_claimed = self.has_claimant = is_watched = False
        heads = sorted(filter(None, map(self._head, tuple(self.groups))))
        while heads:
            _, arrival, request, attempt = entry = heapq.heappop(heads)
            if entry is not self._head(group := request.group):
                continue
            request.has_claim = False
            if attempt(request):
                self._end_wait(request)
                if request.answer is not None:
                    request.answer()
            elif request.group != group:
                heapq.heappop(self.groups[group])
                self._add(moved := (_place_of(request), arrival, request, attempt))
                heapq.heappush(heads, moved)
            elif request.has_claim and self._is_moving():
                self.is_claimed = True
                return True
            else:
                self.has_claimant |= request.has_claim
                is_watched |= request.is_watchful
                continue
            if (follower := self._head(group)) is not None:
                heapq.heappush(heads, follower)
        return is_watched


def _place_of(request: Request) -> tuple[float, ...]:
    return -request.priority, *request.rank
