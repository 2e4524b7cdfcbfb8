"""Turning the YAML parser's errors into messages that name the likely mistake."""

import re

import yaml

from evalship.core.errors import UsageError

MAX_DEPTH = 100
TOO_DEEP = f"this is nested over {MAX_DEPTH} levels deep. Flatten it."
QUOTE = "Put the whole text in quotes."
BRACES = 'YAML reads a text that starts with {{ as a mapping. Put it in quotes: "{{ input }}".'
_INDENT = "Line up the keys of a mapping, and the dashes of a list."
_PASTED = [
    (r"^<{7} ", "a merge conflict is still in this file. Resolve it."),
    (r"^```", "``` belongs to Markdown, not YAML. Remove this line."),
    (r"^[ -]*(?:\w+:|-)\xa0", "this line has a no-break space. Type a plain one."),
]
# Words in the parser's message, and the mistake that they nearly always mean.
_ADVICE = {
    "mapping values are not allowed": 'a ": " stands where no key can. If it is part of a text, '
    "put the text in quotes. If it ends a key, check the indentation and the line above.",
    "could not find expected ':'": 'this is not "key: value". Put a colon and a space after the '
    "key, or indent the line if it continues a text.",
    "escape": "in double quotes a backslash starts an escape. Use single quotes for a regex or a "
    "Windows path.",
    "quoted scalar": "a quote opens here and is never closed. Close it.",
    "cannot start any token": f"a plain text cannot start with @, ` or %. {QUOTE}",
    "flow sequence": "a [ opens here and its list is not closed, or lacks a comma. If it is text, "
    "put it in quotes.",
    "flow mapping": "a { opens here and its mapping is not closed, or lacks a comma. If it is "
    "text, put it in quotes.",
    "while scanning an a": f"a plain text cannot start with * or &. {QUOTE}",
    "block scalar": "after | or >, start the text on the next line and indent all of it.",
    "while parsing a block": f"this does not fit the lines above. {_INDENT} If a text starts with "
    "a quote or a bracket, put all of it in quotes.",
    "nesting depth": TOO_DEEP,
    "document start": f"this does not fit the lines above. {_INDENT}",
}
# The parser notices these further down, so the message points to where the construct began.
_FOUND_LATE = ("could not find expected ':'", "quoted scalar", "flow sequence", "flow mapping")


def explain_yaml_error(error: yaml.MarkedYAMLError, text: str, name: str) -> UsageError:
    said, mark = f"{error.context} {error.problem}", error.problem_mark
    assert mark is not None
    start = text.rfind("\n", 0, mark.index) + 1
    line = text[start : start + 1000].partition("\n")[0]
    for pattern, message in _PASTED:  # The parser only fails some lines after these.
        if found := re.search(pattern, text[: start + len(line)], re.M):
            number = text.count("\n", 0, found.start()) + 1
            return UsageError(message, f"{name}:{number}")
    if re.match(r"[ -]*\t", line):
        message = "YAML cannot be indented with tabs. Use spaces."
    elif text.startswith(("{{", "{%"), mark.index) or line.startswith("{%", mark.column - 1):
        message = BRACES
    else:
        words = next((words for words in _ADVICE if words in said), "")
        message = _ADVICE.get(words, f"this is not valid YAML: {error.problem}.")
        if words in _FOUND_LATE:
            mark = error.context_mark or mark
    return UsageError(message, f"{name}:{mark.line + 1}")
