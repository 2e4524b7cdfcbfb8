"""For commands that work on a single suite."""

from evalship.core.errors import UsageError
from evalship.suite.load import load_to_run
from evalship.suite.suite import Suite


def one_suite(path: str | None) -> Suite:
    """The suite named, or the only one in a folder; by default, under evals/."""
    suite, *others = load_to_run([path] if path else [])
    if others:
        raise UsageError(f"{path or 'evals'} holds several suites. Name one, such as {suite.path}.")
    return suite
