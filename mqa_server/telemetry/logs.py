"""The form of the log. Code logs with `logging`, and passes fields in `extra`."""

import logging
from typing import Literal, TypeAlias

import structlog

LogFormat: TypeAlias = Literal["text", "json"]
LogLevel: TypeAlias = Literal["debug", "info", "warning", "error"]


def log_to_stderr(form: LogFormat, level: LogLevel) -> None:
    # Both renderers escape field values, so that a caller's text cannot forge a log line.
    renderer = (
        structlog.processors.JSONRenderer()
        if form == "json"
        else structlog.dev.ConsoleRenderer(colors=False, repr_native_str=True, pad_level=False)
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processor=renderer,
            foreign_pre_chain=[
                structlog.processors.TimeStamper("iso"),
                structlog.stdlib.add_log_level,
                structlog.stdlib.ExtraAdder(),
                structlog.processors.format_exc_info,  # Rich tracebacks would print local values.
            ],
        )
    )
    # Other libraries' lines are wanted only as warnings.
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else None)
    logging.getLogger("mqa_server").setLevel(level.upper())
    logging.captureWarnings(True)
