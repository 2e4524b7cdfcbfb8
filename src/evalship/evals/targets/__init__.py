"""What an eval calls: the suite's prompt, a function, an app, a program or a record."""

from evalship.evals.targets.answer import Target
from evalship.suite.settings import TargetSettings
from evalship.suite.suite import Suite


def app_target(suite: Suite, settings: TargetSettings) -> Target:
    """The target that a suite's `target` key names."""
    with suite.blaming("target"):
        if settings.recorded:
            from evalship.evals.targets.recorded import recorded_target

            return recorded_target(settings.recorded)
        if settings.http:
            from evalship.evals.targets.http import http_target

            return http_target(suite, settings.http)
        if settings.command:
            from evalship.evals.targets.command import command_target

            return command_target(suite, settings.command)
        from evalship.evals.targets.python import python_target

        return python_target(suite, settings.python)
