"""How a program that is an eval's `command` target reports its own steps as it exits."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from evalship.core import traffic
from evalship.core.jsontext import encode
from evalship.core.reply import Reply
from evalship.core.scope import REPORT_VARIABLE, current_scope
from evalship.core.steps import Step


class ProgramReport(Struct):
    steps: list[Step]
    replies: list[Reply]
    traffic: traffic.Outbound


def report_at_exit() -> None:
    path, steps = Path(os.environ[REPORT_VARIABLE]), current_scope().steps
    traffic.install()

    @atexit.register
    def report() -> None:
        seen = list(steps or ())
        replies = [step for step in seen if isinstance(step, Reply)]
        traffic.shared.other += "grpc" in sys.modules
        others = [step for step in seen if not isinstance(step, Reply)]
        # The file has gone if this process outlived its case.
        with suppress(OSError), path.open("ab") as file:
            file.write(encode(ProgramReport(others, replies, traffic.shared)) + b"\n")
