"""The logger "rowire", which the engine's lines reach through `emit`."""

import logging

logger = logging.getLogger("rowire")


def emit(level: int, file: str, line: int, age: float, text: str) -> None:
    """Log a line that the engine wrote `age` seconds ago."""
    if logger.isEnabledFor(level):
        record = logger.makeRecord(logger.name, level, file, line, text, (), None)
        record.created -= age
        record.relativeCreated -= age * 1000
        record.msecs = record.created % 1 * 1000
        logger.handle(record)
