"""Options that several commands share, and the runners that they describe."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from evalship.reports import FORMATS

if TYPE_CHECKING:
    from evalship.evals import Options, Runner


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f'"{text}" is not a whole number from 1')
    return int(text)


def dollars(text: str) -> float:
    try:
        if 0 <= (amount := float(text.removeprefix("$"))) < float("inf"):
            return amount
    except ValueError:
        pass
    raise ArgumentTypeError(f'"{text}" is not an amount in USD, such as 0.50')


def suite_arguments(parser: ArgumentParser) -> None:
    help = "suite files or folders (default: every *.eval.yaml under evals/)"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=help)


def call_arguments(parser: ArgumentParser) -> None:
    """For commands that run suites."""
    add = parser.add_argument
    add("--model", action="append", default=[], help="provider:name or alias to use instead")
    add("--concurrency", type=positive, metavar="N", help="cases at once")
    add("--max-cost", type=dollars, metavar="USD", help="stop before spending more than this")
    add("--dry-run", action="store_true", help="validate and estimate; call nothing")
    add("--ray", metavar="ADDRESS", help="spread the cases over a Ray cluster; local starts one")


def report_arguments(parser: ArgumentParser, *formats: str) -> None:
    """`--json`, and an option for each of these names in FORMATS."""
    for name, (_, help) in FORMATS.items():
        if name == "json" or name in formats:
            parser.add_argument(f"--{name}", metavar="PATH", help=help)


def run_options(args: Namespace, **more: Any) -> "Options":
    """What `call_arguments` asked for."""
    from evalship.evals import Budget, Options

    budget = None if args.max_cost is None else Budget(args.max_cost)
    return Options(concurrency=args.concurrency, budget=budget, ray=args.ray, progress=True, **more)


def runners(args: Namespace, paths: Sequence[str], **options: Any) -> "list[Runner]":
    """A runner for each `--model` of each suite in turn, all validated before any is run."""
    from evalship.core.scope import InScope, Scope
    from evalship.evals import Runner
    from evalship.suite import load_to_run

    shared = run_options(args, **options)
    with InScope(Scope("eval")):  # A check's file may make a client for the suite, on import.
        suites = load_to_run(paths)
    if args.model:
        suites = [suite.with_model(model) for suite in suites for model in args.model]
    return [Runner(suite, shared) for suite in suites]
