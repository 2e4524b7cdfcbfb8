"""List the latest traces, or show one in full. Production traffic, unless --evals.

  evalship traces --since 2h --outcome truncated
  evalship traces --user u-1842 --since 2d --until 1d
  evalship traces 01a3f09c27d4e81b5c90f2aa
  evalship traces --user u-1842 --erase

Exit: 0 done, 2 bad usage, an unknown id, or a store that cannot be used.
"""

from argparse import ArgumentParser, Namespace

from evalship.commands import options
from evalship.production.filters import filter_arguments, filter_from, period_from

_SHOWN = 20


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("ids", nargs="*", metavar="ID", help="the traces to show in full, or any call in each")
    filter_arguments(parser, None)
    add("--failed", action="store_true", help="just the failures")
    add("--flagged", action="store_true", help="just those that were flagged")
    help = 'just those with all these words, "this phrase" or this id, in any letter case'
    add("--search", metavar="TEXT", help=help)
    help = f"the most to list (default: {_SHOWN}, and all in --json)"
    add("--limit", type=options.positive, metavar="N", help=help)
    help = "erase all of --user's traces, cached replies and cached questions"
    add("--erase", action="store_true", help=help)


def main(args: Namespace) -> int:
    if args.erase:
        from evalship.production.erasure import erase

        return erase(args)

    from itertools import islice

    from msgspec.structs import replace

    from evalship.commands.output import Reports
    from evalship.production.no_match import nothing_found
    from evalship.production.traces_report import older, trace_report, traces_json, traces_table
    from evalship.tracing.queries import find_traces, get_trace

    with Reports(args) as reports:
        if args.ids:
            traces = [get_trace(request_id) for request_id in args.ids]
            reports.show(["\n\n".join("\n".join(trace_report(trace)) for trace in traces)])
            reports.write("json", lambda: traces_json(traces))
            return 0
        chosen = replace(
            filter_from(args), failed=args.failed, flagged=args.flagged, search=args.search
        )
        most = min(args.limit or _SHOWN, 2**31)  # `islice` refuses a huge number.
        traces = list(islice(find_traces(chosen), most + 1))
        period = period_from(args).phrase
        lines = traces_table(traces[:most], args.by) if traces else nothing_found(chosen, period)
        if len(traces) > most:
            adds_up = f", and `evalship failures --by {args.by}` adds up all" if args.by else ""
            lines.append(f"{older(chosen, traces[most - 1])} --limit N lists more{adds_up}.")
        reports.show(lines)
        listed = traces[:most] if args.limit else find_traces(chosen)
        reports.write("json", lambda: traces_json(listed))
        return 0
