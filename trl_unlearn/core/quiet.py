"""Silences this package's warnings."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silence our warnings, for trial runs that would each say that they have too little data."""
    logger = logging.getLogger("trl_unlearn")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
