"""`--dry-run`: what a run would call and cost, without calling anything."""

from typing import TYPE_CHECKING

from msgspec import Struct

from evalship.core.errors import CannotMeasure
from evalship.core.jsontext import as_text
from evalship.core.reply import Usage, total_cost
from evalship.core.request import estimate_tokens
from evalship.evals.targets.prompt import case_request

if TYPE_CHECKING:
    from evalship.evals.runner import Runner

REPLY_TOKENS = 256  # Assumed where neither `expect` nor `max_tokens` suggests a length.
_JUDGE_TOKENS = Usage(input_tokens=250, output_tokens=100)  # Its instructions, and its reasons.


class Estimate(Struct):
    name: str
    total: int  # Cases and their repeats.
    calls: int  # To the first model or the target, and to judges if every free check passes.
    judge_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    missing: list[str]  # Keys that the real run needs.


def estimate(runner: "Runner", repeats: int = 1) -> Estimate:
    suite, pipeline = runner.suite, runner.examiner.pipeline
    judges = list(runner.judges.models) if runner.judges else []
    cost: float | None = 0.0 if pipeline or suite.recorded else None
    tokens_in = tokens_out = 0
    for case in runner.cases:
        reply = REPLY_TOKENS if case.expect is None else len(as_text(case.expect)) // 4 + 2
        calls = []
        if pipeline:
            request = case_request(suite, case, attach=False)
            reply = min(reply, suite.max_tokens or reply)
            model = pipeline.router.choose(request).models[0]
            calls.append((model, Usage(estimate_tokens(request.body), reply)))
        shown = len(as_text([case.input, case.context, case.expect])) // 4 + reply if judges else 0
        judging = Usage(_JUDGE_TOKENS.input_tokens + shown, _JUDGE_TOKENS.output_tokens)
        for model, usage in calls + [(judge, judging) for judge in judges]:
            tokens_in += usage.input_tokens
            tokens_out += usage.output_tokens
            cost = total_cost((cost, model.cost(usage)))
    missing = [model.missing for model in runner.models() if model.missing]
    try:
        runner.examiner.target.require_keys()
    except CannotMeasure as error:
        missing.append(str(error))
    total = len(runner.cases) * repeats
    return Estimate(
        name=suite.name,
        total=total,
        calls=total * len(judges) + (0 if suite.recorded else total),
        judge_calls=total * len(judges),
        input_tokens=tokens_in * repeats,
        output_tokens=tokens_out * repeats,
        cost_usd=None if cost is None else cost * repeats,
        missing=list(dict.fromkeys(missing)),
    )
