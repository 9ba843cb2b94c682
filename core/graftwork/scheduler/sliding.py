"""The pages of the layers that see only a window."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from graftwork.scheduler.request import Request


def window_span(window: int, page_size: int) -> int:
    """The most pages that a generating request holds, with a step in flight."""
    return _lookback(window, page_size) + 2


def _lookback(window: int, page_size: int) -> int:
    """How many pages a token may read before its own."""
    return -(-(window - 1) // page_size)


class SlidingPool:
    """Pages 1 to `num_pages`, taken as a request's tokens are planned and dropped as they age.

    The prefix cache knows only the main pool's pages. A page here is cached by being tied to the
    main page that holds the same tokens, until that is given up or this pool needs the room.
    """

    def __init__(self, num_pages: int, page_size: int, window: int) -> None:
        self.num_pages = num_pages
        self.blank = num_pages + 1
        """The page of zeros that stands in a row for each page that was dropped."""
        self._page_size = page_size
        self._lookback = _lookback(window, page_size)
        self._span = window_span(window, page_size)
        self._free = list(range(num_pages, 0, -1))
        self._users = [0] * (num_pages + 1)
        self._tied: dict[int, int] = {}
        """By page of the main pool. `_anchors` is its inverse."""
        self._anchors: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Tied pages that no request holds, the least recently used first."""
        self._edits: dict[int, dict[int, int]] = {}
        """What the runner's table doesn't have yet, by row and index."""

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    def state(self) -> dict[str, int]:
        return {
            "num_sliding_pages": self.num_pages,
            "num_free_sliding_pages": len(self._free),
            "num_cached_sliding_pages": len(self._idle),
            "num_used_sliding_pages": len(self._users) - self._users.count(0),
        }

    def servable(self, prefix: Sequence[int]) -> Sequence[int]:
        """The longest start of a cached prefix whose last window is here too."""
        end = index = len(prefix)
        while index > max(end - self._lookback, 0):
            index -= 1
            if prefix[index] not in self._tied:
                end = index
        return prefix[:end]

    def cost(self, request: Request, prefix: Sequence[int]) -> int:
        """The available pages with which a waiting request can read all its known tokens."""
        idle = sum(page in self._idle for page in self._last_window(prefix))
        return min(idle + self._pages_for(len(request.token_ids)) - len(prefix), self._span)

    def reserve(self, request: Request, output_pages: float) -> float:
        """What to hold back for the rest of a prompt, and for output until it fills the window."""
        unread = max(len(request.pages) - len(request.sliding_pages), 0)
        room = max(self._span - self._pages_for(len(request.token_ids)), 0)
        return min(unread, self._span) + min(output_pages, room)

    def gains(self, requests: Iterable[Request], prefix: Sequence[int]) -> Iterator[int]:
        """The pages that releasing each request in turn would free, apart from `prefix`'s."""
        users, kept, released = self._users, set(self._last_window(prefix)), Counter[int]()
        for request in requests:
            held = request.sliding_pages[request.num_slid :]
            released.update(held)
            yield sum(released[page] == users[page] for page in held if page not in kept)

    def attach(self, request: Request, prefix: Sequence[int]) -> None:
        held = self._last_window(prefix)
        for page in held:
            self._idle.pop(page, None)
            self._users[page] += 1
        request.num_slid = len(prefix) - len(held)
        request.sliding_pages = [self.blank] * request.num_slid + held
        self._edits[request.row] = dict(enumerate(request.sliding_pages))

    def growing(self, requests: Iterable[Request]) -> list[Request]:
        """Those that need a page for their next token, whether of the prompt or the output."""
        size = self._page_size
        return [
            r for r in requests if r.max_computed > r.num_computed == len(r.sliding_pages) * size
        ]

    def extend(self, request: Request, num_tokens: int) -> int:
        """Find pages for as many as possible of the next `num_tokens`, and say for how many."""
        pages, edits = request.sliding_pages, self._edits.setdefault(request.row, {})
        wanted = self._pages_for(request.num_computed + num_tokens) - len(pages)
        for _ in range(min(wanted, self.num_available)):
            if not self._free:
                self.untie([self._anchors[next(iter(self._idle))]])
            page = edits[len(pages)] = self._free.pop()
            self._users[page] = 1
            pages.append(page)
        return min(num_tokens, len(pages) * self._page_size - request.num_computed)

    def slide(self, request: Request, position: int) -> None:
        """No launched step computes a token before `position`: drop what only those could see."""
        for index in range(request.num_slid, position // self._page_size - self._lookback):
            self._drop(request.sliding_pages[index])
            request.sliding_pages[index] = self.blank
            self._edits.setdefault(request.row, {})[index] = self.blank
            request.num_slid += 1

    def trim(self, request: Request, num_pages: int) -> None:
        while len(request.sliding_pages) > num_pages:
            self._drop(request.sliding_pages.pop())
        self.slide(request, request.num_computed)

    def release(self, request: Request) -> None:
        for page in reversed(request.sliding_pages[request.num_slid :]):
            self._drop(page)
        request.sliding_pages, request.num_slid = [], 0
        self._edits.pop(request.row, None)

    def tie(self, request: Request, anchors: Sequence[int]) -> None:
        """`anchors` are main pages for the request's leading tokens, perhaps another's work."""
        start = request.num_slid
        for anchor, page in zip(anchors[start:], request.sliding_pages[start:], strict=False):
            if anchor not in self._tied and page not in self._anchors:
                self._tied[anchor], self._anchors[page] = page, anchor

    def untie(self, anchors: Iterable[int]) -> None:
        for anchor in anchors:
            if page := self._tied.pop(anchor, None):
                del self._anchors[page]
                if not self._users[page]:
                    del self._idle[page]
                    self._free.append(page)

    def take_edits(self) -> list[tuple[int, int, int]]:
        edits, self._edits = self._edits, {}
        return [(row, *cell) for row, cells in edits.items() for cell in cells.items()]

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_size)

    def _last_window(self, prefix: Sequence[int]) -> list[int]:
        return [self._tied[anchor] for anchor in prefix[max(len(prefix) - self._lookback, 0) :]]

    def _drop(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._anchors:
            self._idle[page] = None
        else:
            self._free.append(page)
