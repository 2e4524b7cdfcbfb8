from pathlib import Path

import pytest

from evalship.cases import read_cases
from evalship.core.errors import UsageError


@pytest.fixture
def load(project):
    """Saves a cases file byte for byte, and reads it."""

    def load(name, content, recorded=None, **columns):
        (project / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_cases(name, folder=Path(), columns=columns, recorded=recorded))

    return load


@pytest.fixture
def refusal(load):
    """The message with which a cases file is refused."""

    def refusal(*arguments, **columns):
        with pytest.raises(UsageError) as caught:
            load(*arguments, **columns)
        return str(caught.value)

    return refusal
