"""Measure the semantic cache on your own pairs of questions, before you turn it on.

PAIRS is JSONL, CSV or any other file that can hold cases. Each row has two questions, "a" and
"b", and "same": true if one answer fits both. Include near misses, such as "cancel" and "not
cancel". It reports the share of same pairs that would hit and of different pairs that would
wrongly hit, lists the false hits, and shows both at other thresholds. It stores no question.

  evalship cache audit pairs.jsonl
  evalship cache audit pairs.jsonl --verifier anthropic:claude-haiku-5-5

Exit: 0 measured, 2 bad usage, 3 a model could not be downloaded or reached, 130 interrupted.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from evalship.commands import options


def _share(text: str) -> float:
    try:
        if 0 <= (share := float(text)) <= 1:
            return share
    except ValueError:
        pass
    raise ArgumentTypeError(f'"{text}" is not a number from 0 to 1, such as 0.9')


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pairs", metavar="PAIRS", help='a file of "a", "b" and "same"')
    parser.add_argument("--suite", help="use this suite's cache.semantic and model aliases")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--threshold", type=_share, metavar="SHARE", help="how sure the local verifier must be")
    add("--verifier", metavar="MODEL", help="a model to verify with, not the local one")
    options.report_arguments(parser)


def main(args: Namespace) -> int:
    from evalship.commands.output import Reports
    from evalship.core import runtime
    from evalship.semantic.audit import (
        audit_pairs,
        matcher_for,
        pairs_json,
        pairs_report,
        read_pairs,
    )

    with Reports(args) as reports:
        pairs = read_pairs(args.pairs)
        matcher = matcher_for(args.suite, args.threshold, args.verifier)
        audit = runtime.run(audit_pairs(pairs, matcher))
        reports.show(pairs_report(audit))
        reports.json(pairs_json(audit))
        return 0
