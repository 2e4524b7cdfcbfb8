"""What reaches the model, for each kind of prompt and input."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalship.core.template import Template

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
CHAT = [{"system": "Be brief."}, {"user": "Q: {{ input }}"}]


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.fixture
def sent(write, cli, server):
    def sent(prompt, case, **keys):
        write("cases.jsonl", [{"expect": "ok", **case}])
        keys = {"model": "openai:m", "prompt": prompt, "cases": "cases.jsonl", **keys}
        ran = cli("run", write("a.eval.yaml", keys))
        return server.calls[-1].body["messages"] if server.calls else ran.err

    return sent


@pytest.mark.parametrize("jinja", ["", "{# forces Jinja #}"])
@pytest.mark.parametrize(
    "text", ["{{ 6*9 }} {%", "${HOME} file://x", 'a "b" \\ c\nd', "- role: system", "007"]
)
def test_data_reaches_the_model_as_typed(sent, text, jinja):
    prompt = [{"system": "For {{ who }}"}, {"user": jinja + "{{ input }}"}]
    expected = turns(("system", f"For {text}"), ("user", text))
    assert sent(prompt, {"input": text, "who": text}) == expected


def test_without_a_prompt_the_input_is_sent_as_it_is(sent):
    assert sent(None, {"input": "hi"}) == turns(("user", "hi"))
    chat = turns(("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    assert sent(None, {"input": chat}) == chat


def test_a_system_prompt_alone_is_followed_by_the_input(sent):
    assert sent([{"system": "s"}], {"input": "hi"}) == turns(("system", "s"), ("user", "hi"))


def test_earlier_turns_are_replayed_before_the_last_and_the_suites_system_wins(sent):
    chat = turns(("system", "mine"), ("user", "a"), ("assistant", "b"), ("user", "c"))
    expected = turns(("system", "Be brief."), ("user", "a"), ("assistant", "b"), ("user", "Q: c"))
    assert sent(CHAT, {"input": chat}) == expected


def test_tool_results_after_the_last_user_turn_survive(sent):
    chat = turns(("user", "a"), ("assistant", None), ("tool", "42"))
    assert sent(CHAT, {"input": chat})[1:] == [{"role": "user", "content": "Q: a"}, *chat[1:]]


def test_variables_come_from_the_suite_the_case_and_a_mapping_input(sent):
    prompt = "{{ a }} {{ b }} {{ c }} {{ labels }} {{ labels | join('/') }}"
    keys = {"vars": {"a": 1, "b": 1, "labels": ["x", "é"]}}
    messages = sent(prompt, {"input": {"c": 3}, "b": 2}, **keys)
    assert messages == turns(("user", '1 2 3 ["x", "é"] x/é'))


def test_context_is_numbered_and_only_added_where_the_prompt_asks(sent):
    case = {"input": "q", "context": ["One.", {"id": "faq-2", "text": "Two."}]}
    assert sent("{{ context }}", case) == turns(("user", "[1] One.\n\n[2] (faq-2) Two."))
    assert sent("{% for c in context %}{{ c }}{% endfor %}", case) == turns(("user", "One.Two."))
    assert sent("{{ input }}", case) == turns(("user", "q"))


def test_a_prompt_that_reads_context_needs_cases_that_have_it(sent):
    assert 'no case has a "context"' in sent("{{ context }} {{ input }}", {"input": "q"})


def test_files_are_attached_to_the_users_turn(sent, write):
    write("a.png", PNG)
    write("b.pdf", b"%PDF-1.4")
    text, image, pdf = sent(CHAT, {"input": "q", "files": ["a.png", "b.pdf"]})[1]["content"]
    assert text == {"type": "text", "text": "Q: q"}
    assert image["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert pdf["file"] == {
        "filename": "b.pdf",
        "file_data": "data:application/pdf;base64,JVBERi0xLjQ=",
    }


@pytest.mark.parametrize("prompt", ["{{ custmer }}", "{{ custmer | upper }}", "{{ custmer.name }}"])
def test_an_unknown_variable_names_itself_and_the_case_before_any_call(sent, prompt):
    message = sent(prompt, {"id": "c7", "input": "q", "customer": "x"})
    assert (
        'cases.jsonl:1: case "c7": unknown variable "custmer". Did you mean "customer"?' in message
    )


def test_the_prompt_can_read_neither_the_answer_nor_pythons_insides(sent):
    assert 'unknown variable "expect"' in sent("{{ expect }}", {"input": "q"})
    assert "unsafe" in sent("{{ input.__class__.__mro__ }}", {"input": "q"})


@given(
    st.lists(st.sampled_from(["{{ a }}", "{{b}}", "{", "}", " ", "\n", "x", "%", "}}"])),
    st.text() | st.integers() | st.none() | st.lists(st.booleans()),
)
def test_the_quick_way_to_render_agrees_with_jinja(parts, value):
    source, variables = "".join(parts), {"a": value, "b": "{{ a }}"}
    if (
        "{{{" not in source
        and "{%" not in source
        and source.count("{{") == source.count("a") + source.count("b")
    ):
        assert Template(source).render(variables) == Template("{##}" + source).render(variables)
