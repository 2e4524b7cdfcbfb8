"""Serve suites over OpenAI's and Anthropic's APIs, so that any app gets the tested feature.

  evalship serve
  curl 127.0.0.1:8787/v1/responses -d '{"model": "sentiment", "input": "it arrived broken"}'

A request's `model` is a suite's name. With no suites, provider:name passes through.
SIGHUP reloads the suites. SIGTERM lets the requests in progress finish.
EVALSHIP_API_KEYS (with commas between) sets the keys that callers must send, and
EVALSHIP_KEY_<NAME> one that traces and metrics show by its name.
Apps may post their OpenTelemetry spans to /v1/traces.

Exit: 0 stopped, 2 bad usage or suite, 3 a provider's key is missing, 130 Ctrl-C.
"""

from argparse import ArgumentParser, Namespace

from evalship.commands.options import positive, suite_arguments


def arguments(parser: ArgumentParser) -> None:
    suite_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs keys (default: 127.0.0.1)")
    add("--port", type=int, default=8787, help="0 picks a free one (default: 8787)")
    add("--workers", type=positive, default=1, metavar="N", help="processes (default: 1)")
    add(
        "--allow-model",
        action="append",
        default=[],
        metavar="GLOB",
        help="pass these models through and no others, as in 'openai:gpt-6-*'; may be repeated",
    )
    add("--gated", action="store_true", help="refuse a suite that differs from its baseline")
    add("--log", action="store_true", help="print a line of JSON for each request, without text")


def main(args: Namespace) -> int:
    from evalship.gateway.workers import start

    return start(
        args.suites,
        args.allow_model,
        host=args.host,
        port=args.port,
        workers=args.workers,
        log=args.log,
        gated=args.gated,
    )
