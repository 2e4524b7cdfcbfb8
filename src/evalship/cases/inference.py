"""Fields that a row holds under another tool's name, and variables inside an input cell."""

from evalship.cases.case import Case, to_chunks
from evalship.cases.cells import LIST_START, cell_data, cell_list, dig
from evalship.cases.columns import INPUT_NAMES, Layout, snake_case
from evalship.cases.conversations import answer_in, as_chat, as_input
from evalship.cases.needs import Needs
from evalship.core.documents import SpelledFloat
from evalship.core.errors import UsageError
from evalship.core.jsontext import is_blank
from evalship.core.messages import is_chat


def infer(case: Case, layout: Layout, needs: Needs) -> None:
    """Fill in the fields that the suite needs and the row has no column for.

    It runs after the id is made, so no id depends on a guess. A guessed column also stays a
    variable, so a prompt that reads it is unaffected.
    """
    if layout.is_table and layout.input >= 0:
        _read_input_cell(case, needs)
    if "context" in layout.guesses and not case.context:
        _infer_context(case, layout, needs)
    answers = _infer_expect(case, layout, needs) if "expect" in layout.guesses else set()
    if case.input is None and (needs.lacks_input(case) or _needs_inferred_expect(case, needs)):
        if "input" in layout.guesses:
            [name] = layout.guesses["input"]
            if not is_blank(value := case.vars.get(name)):
                case.input = as_input(value, case.vars)
                case.inferred += ("input",)
            elif needs.receiver:
                raise _blank(name, case)
        elif needs.receiver == "app":  # It would be given every variable, the answer too.
            case.input = {name: case.vars[name] for name in case.vars if name not in answers}
            case.inferred += ("input",)
    if layout.nested and needs.sends_input:
        _drop_answer_from_input(case, layout)


def _needs_inferred_expect(case: Case, needs: Needs) -> bool:
    """Whether an app's or a recorded output is compared with an `expect` that was guessed."""
    return needs.receiver != "model" and "expect" in case.inferred and needs.expect(case)


def _read_input_cell(case: Case, needs: Needs) -> None:
    if is_blank(case.input):
        column = case.header.fields["input"]
        others = (value for value in case.vars.values() if not is_blank(value))
        shown = needs.in_prompt & {"input", column, snake_case(column)}
        is_needed = needs.sends_input and not any(map(needs.allows_blank, shown))
        if not case.files and (is_needed or not (any(others) or case.context)):
            raise _blank(column, case)
        return
    data = cell_data(case.input)
    if isinstance(data, dict):
        # A column of the same name wins, and the cell's own text stays {{ input }}.
        taken = {*case.vars, "input", "expect", *(["context"] if case.context else [])}
        found = {key: value for key, value in data.items() if type(key) is str and key not in taken}
        case.vars |= found
        case.inferred += tuple(found)
    elif data is not case.input and (chat := as_chat(data)):
        names = (*INPUT_NAMES, snake_case(case.header.fields["input"]))
        if needs.receiver == "model" and needs.in_prompt.isdisjoint(names):
            case.input = chat
            case.inferred += ("input",)


def _blank(column: str, case: Case) -> UsageError:
    return UsageError(
        f'this case has no input: "{column}" is blank. Fill it in, or delete the row. To test an '
        'empty input, move the case to JSON or YAML, with `input: ""`.',
        case.where,
    )


def _infer_context(case: Case, layout: Layout, needs: Needs) -> None:
    within = case.input if isinstance(case.input, dict) else ()
    if "context" in needs.preset or "context" in case.vars or "context" in within:
        return
    [name] = layout.guesses["context"]
    value = case.vars.get(name)
    try:
        if isinstance(value, str) and LIST_START.match(value):
            value = cell_list(value)
        elif layout.is_table and snake_case(name) == "retrieval_context":  # As DeepEval joins them.
            value = [chunk for chunk in str(value).split("|") if chunk.strip()]
        if chunks := to_chunks(value):
            case.context = chunks
            case.inferred += ("context",)
    except UsageError as error:  # Unless the prompt needs it, it stays a variable only.
        if "context" in needs.in_prompt:
            raise error.at(case.where) from None


def _infer_expect(case: Case, layout: Layout, needs: Needs) -> set[str]:
    """Set `expect` from the guessed column. Returns the variables that hold the answer."""
    name, *path = layout.guesses["expect"]
    holders = {name, snake_case(name)}
    if case.expect is not None or holders & needs.in_prompt or not needs.expect(case):
        return set()
    value = dig(case.vars.get(name), path)
    if is_chat(turns := cell_data(value)):  # A completion, as messages.
        value = answer_in(turns[-1])
    if not is_blank(value):
        case.expect = value.text if isinstance(value, SpelledFloat) else value
        case.inferred += ("expect",)
    return holders


def _drop_answer_from_input(case: Case, layout: Layout) -> None:
    """With `columns: {input: item, expect: item.answer}`, the input holds the answer."""
    outer, inner = layout.path(layout.input), layout.path(layout.expect)
    if outer and inner[: len(outer)] == outer != inner and isinstance(case.input, dict):
        key, whole = inner[len(outer)], case.input
        if not as_chat(whole.get(key)):
            case.input = {name: whole[name] for name in whole if name != key}
            case.vars |= {name: case.input for name in case.vars if case.vars[name] is whole}
