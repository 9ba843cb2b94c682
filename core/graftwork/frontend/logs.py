"""Sets up the `graftwork` logger, and no other."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("graftwork")


class _Fallback(logging.Handler):
    """Writes to standard error for as long as the application has no handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.getLogger().handlers:
            try:
                print(self.format(record), file=sys.stderr, flush=True)
            except Exception:
                self.handleError(record)


def set_log_level(level: str, origin: str = "") -> None:
    logger.setLevel(level.upper())
    if not logger.handlers:
        handler = _Fallback()
        layout = f"[%(asctime)s{origin}] %(levelname)s %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%X"))
        logger.addHandler(handler)


@contextmanager
def startup_logging(level: str) -> Iterator[None]:
    """Set `level`, but let warnings through for now: they concern the caller's own options."""
    set_log_level(level)
    logger.setLevel(min(logger.level, logging.WARNING))
    try:
        yield
    finally:
        set_log_level(level)
