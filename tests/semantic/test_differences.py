import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import evalship
from evalship.semantic.differences import difference


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        ("ship 3 crates", "ship 30 crates", "number"),
        ("ship 3 crates", "ship thirty crates", "number"),
        ("ship 3 crates", "ship crates", "number"),
        ("show 11 rows", "show the first ten rows", "number"),
        ("come at 40", "come at ten thirty", "number"),
        ("post 1.5 kg", "post 15 kg", "number"),
        ("root of 144", "root of -144", "number"),
        ("is 1/2 enough", "is 2/1 enough", "number"),
        ("كم سعر ٣ تذاكر", "كم سعر ٨ تذاكر", "number"),
        ("is 50 Mb enough", "is 50 MB enough", "unit"),
        ("read a file in C++", "read a file in C", "symbol"),
        ("what does ls -r do", "what does ls -R do", "symbol"),
        ("price > 100", "price >= 100", "symbol"),
        ("what is 12 * 7", "what is 12 / 7", "symbol"),
        ("what is 2 + 3 * 4", "what is (2 + 3) * 4", "symbol"),
        ("what is 2 + (3 * 4)", "what is (2 + 3) * 4", "symbol"),
        ("what is 12 - 7", "what is 12 x 7", "symbol"),
        ("solve x - y", "solve x y", "symbol"),
        ("order 150 cups", "order a hundred and five cups", "number"),
        ("what is price - cost", "what is cost - price", "swap"),
        ("What is 5!", "What is 5?", "symbol"),
        ("what is .env for", "what is env for", "symbol"),
        ("add 2 and 2", "add 2 and 2 and 2", "number"),
        ("under $20", "under €20", "name or sign"),
        ("it was 👍", "it was 👎", "name or sign"),
        ("mail kim@example.com", "mail kim@example.org", "code or quotation"),
        ("ticket ab-1042", "ticket ac-1042", "code or quotation"),
        ('spell "big"', 'spell "large"', "code or quotation"),
        ("fly to Austria", "fly to Australia", "name or sign"),
        ("from Oslo to Rome", "from Rome to Oslo", "swap"),
        ("trains from oslo to rome", "any train from rome to oslo today", "swap"),
        ("what is 10 - 4", "what is 4 - 10", "swap"),
        ("从北京到上海", "从上海到北京", "swap"),
        ("where is it", "где это", "script"),
    ],
)
def test_what_models_overlook_tells_questions_apart(first, second, kind):
    assert difference(first, second) == difference(second, first) == kind


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ship 3 crates", "please ship three crates"),
        ("wire $2,500", "wire two thousand five hundred dollars"),
        ("order 105 cups", "order a hundred and five cups"),
        ("pay on the 15th", "pay on the fifteenth"),
        ("show the first 10 rows", "show the first ten rows"),
        ("order 24 eggs", "order two dozen eggs"),
        ("track my order", "track my order please 🙏"),
        ("It broke. What now?", "it broke - what now?"),
        ("Hi, I need help", "Hi -- I need help"),
        ("Is room 4 free?", "room 4 - is it free?"),
        ("the 10 GB plan", "the 10gb plan"),
        ("from Oslo to Rome", "to Rome from Oslo"),
        ("What's the user's plan?", "Which plan does the user have?"),
        ("Show me Q3 revenue", "show the q3 revenue"),
    ],
)
def test_rewording_is_left_to_the_verifier(first, second):
    assert difference(first, second) is None


@given(st.text(), st.text())
@example("pay $ or €", "pay $")
def test_a_difference_does_not_depend_on_which_came_first(first, second):
    assert difference(first, first) is None
    assert difference(first, second) == difference(second, first)


def test_without_the_extra_a_client_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(evalship.UsageError, match=r'pip install "\.\[semantic\]"'):
        evalship.Client("openai:m", cache={"semantic": True})
