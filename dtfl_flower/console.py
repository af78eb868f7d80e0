"""Terminal output. Users' text is never read as markup."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console


def plain_console(stderr: bool = False, quiet: bool = False) -> Console:
    return Console(
        stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(record.getMessage())


@contextmanager
def messages_to(console: Console) -> Iterator[None]:
    """Print the `dtfl` logger's messages, above any live display."""
    logger, handler = logging.getLogger("dtfl"), _ConsoleHandler(console)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
