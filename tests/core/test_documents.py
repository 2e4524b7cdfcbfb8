from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalship.core import documents
from evalship.core.documents import MAX_BYTES, Document, read_document, to_yaml
from evalship.core.errors import UsageError


def parse(text):
    return Document(text, Path("a.yaml"))


def test_only_plain_numbers_true_false_and_null_are_not_text():
    texts = ["007", "no", "off", "12:30", "2026-03-14", "0x1F", "1_000", "+1", "1.2.3", ".inf"]
    assert parse(f"[{', '.join(texts)}]").data == texts
    values = parse("[7, -2, 0.50, .5, 1e-3, true, False, null, '7', !!str 7]").data
    assert values == [7, -2, 0.5, 0.5, 0.001, True, False, None, "7", "7"]


def test_a_key_has_its_line_or_its_nearest_parents():
    document = parse("# é🚢\nmodel: m\nChecks:\n  - json\n  - equals: a\n    at: b\n")
    paths = [["model"], ["checks"], ["checks", 1, "at"], ["checks", 0, "x"], ["checks", 9]]
    assert [document.where(*keys) for keys in paths] == [f"a.yaml:{n}" for n in (2, 3, 6, 4, 3)]


def test_anchors_and_merges_work_and_own_keys_win():
    assert parse("---\na: &a {x: 1, y: 1}\nb: {<<: *a, y: 2}\n---\n").data["b"] == {"x": 1, "y": 2}


def test_json_may_have_tabs_and_escaped_emoji(write):
    path = write("a.json", b'{\n\t"a": "\\ud83d\\udea2 \\\\ud83d"\n}')
    assert read_document(path).data == {"a": "🚢 \\ud83d"}


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("a: 1\nb:\n\t- x\n", 3, "tabs"),
        ("a: 1\nuser: {{ input }}\n", 2, "starts with {{"),
        ("a: 1\nuser: {{ input }} and more\n", 2, "starts with {{"),
        ("a: 1\nuser: {% if x %}y{% endif %}\n", 2, "in quotes"),
        ("a: 1\nuser: Review: {{ input }}\n", 2, '": " stands where no key can'),
        ("a: 1\nmodel:openai\nb: 2\n", 2, "a colon and a space"),
        ("a: 1\nb: 2\na: 3\n", 3, '"a" is already set on line 1'),
        ('a: 1\nregex: "\\d+"\n', 2, "single quotes"),
        ('a: 1\nregex: "\\bok\\b"\n', 2, "backspace"),
        ('a: 1\nb: "open\nc: 2\n', 2, "never closed"),
        ("a: 1\nb: [x, y\nc: 2\n", 2, "not closed"),
        ("a: 1\ninput: Order #12 is late\n", 2, 'drop "#12"'),
        ("a: 1\ninput: *very* late\n", 2, "cannot start with *"),
        ("a: 1\ninput: !urgent call\n", 2, "cannot start with !"),
        ("a: 1\nb: !!python/object/apply:os.getcwd []\n", 2, "cannot start with !"),
        ("a: 1\ninput: @anna hi\n", 2, "cannot start with @"),
        ('a: 1\ninput: "Hi" she said\n', 2, "put all of it in quotes"),
        ("a:\n    b: 1\n  c: 2\n", 3, "Line up"),
        ("a:\n\xa0\xa0b: 1\n", 2, "no-break"),
        ("a:\xa0x\nb: 1\n", 1, "no-break"),
        ("```yaml\na: 1\n```\n", 1, "Markdown"),
        ("a: 1\n<<<<<<< HEAD\nb: 2\n=======\n", 2, "merge conflict"),
        ("a: 1\n---\nb: 2\n", 2, "second document"),
        ("a: é\nb: \x1b[0m\n", 2, "U+001B"),
        ("a: &a [*a]\n", 1, "names no anchor"),
        pytest.param("[" * 50_000, 1, "100 levels", id="deep"),
    ],
)
def test_a_usual_slip_gets_its_line_and_its_cause(text, line, cause):
    with pytest.raises(UsageError) as caught:
        parse(text)
    assert caught.value.where == f"a.yaml:{line}"
    assert cause in caught.value.message


def test_aliases_that_multiply_are_refused():
    levels = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    with pytest.raises(UsageError, match="repeat too much"):
        parse(f"a0: &a0 lol\n{levels}")


def test_a_file_of_too_many_values_is_refused(monkeypatch):
    monkeypatch.setattr(documents, "MAX_VALUES", 1000)
    assert len(parse("- a\n" * 999).data) == 999
    with pytest.raises(UsageError, match=r"a\.yaml:1000: this file has over 1,000 values"):
        parse("- a\n" * 2000)


def test_a_file_past_the_limit_is_refused_unread():
    with Path("big.yaml").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(UsageError, match="over 32 MB"):
        read_document(Path("big.yaml"))


TEXT = st.text("a0e1.-:#{}[]&*!|>'\"\\ \t\r\n\u2028é🚢~") | st.sampled_from(["no", "1e3", "null"])
DATA = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(0.5, 9) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


@given(st.lists(DATA, max_size=3), st.booleans())
def test_what_is_written_reads_back(data, flow):
    assert parse(to_yaml(data, flow=flow)).data == data


@given(st.text("ab:-#{}[],&*!|>'\"\\ \t\n?%<"))
def test_any_text_is_read_or_refused_with_a_line(text):
    try:
        where = parse(text).where()
    except UsageError as error:
        where = error.where
    assert 1 <= int(where.removeprefix("a.yaml:")) <= text.count("\n") + 2
