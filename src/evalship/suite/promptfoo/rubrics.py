"""Model-graded assertions as questions for a judge."""

from typing import Any

from evalship.core.jsontext import as_text

_MEETS = "Does the output meet this requirement: “{}”"
_AGREES = "Is the output factually consistent with this reference: “{}”"
QUESTIONS = {
    "llm-rubric": _MEETS,
    "not-llm-rubric": "Does the output fail to meet this requirement: “{}”",
    "model-graded-closedqa": _MEETS,
    "g-eval": _MEETS,
    "factuality": _AGREES,
    "model-graded-factuality": _AGREES,
    "answer-relevance": "Does the output address what the input asks for?",
    "context-faithfulness": "Does this text support every claim in the output: “{}”",
    "is-refusal": "Does the output decline to do what the input asks?",
    "not-is-refusal": "Does the output try to do what the input asks, and not decline?",
}


def rubric_text(kind: str, value: Any) -> str:
    """What goes into the question, still as Nunjucks."""
    if kind == "context-faithfulness":
        return "{{ context }}"
    text = "; ".join(map(as_text, value)) if isinstance(value, list) else as_text(value)
    return text.strip().replace("“", '"').replace("”", '"')
