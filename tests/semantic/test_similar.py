import pytest

import evalship

pytestmark = pytest.mark.real

REFUND = "You can return items within thirty days for a refund."
FILLER = "Thank you for writing to us. " * 18


def passes(expect, output):
    cases = [{"input": "?", "expect": expect}]
    return evalship.evaluate(lambda _: output, cases, checks=["similar"]).cases[0].outcome == "ok"


@pytest.mark.parametrize(
    ("expect", "output", "passed"),
    [
        (REFUND, "Our refund window is 30 days.", True),
        (REFUND, "Our office dog is called Biscuit.", False),
        (REFUND, "Shipping takes 3 days.", False),
        (REFUND, "I'm sorry, I can't help with that.", False),
        ("退款需要五天。", "五天内退款到账。", True),
        ("退款需要五天。", "今天天气很好。", False),
        ("ᏅᏓᎩᏅᏏᏛ ᎠᎹ", "ᎣᏏᏲ ᏙᎯᏧ", False),
    ],
)
def test_by_default_an_off_topic_answer_fails(expect, output, passed):
    assert passes(expect, output) == passed


def test_the_end_of_a_long_answer_counts():
    assert not passes(FILLER + f"{REFUND} " * 30, FILLER + "Volcanoes erupt molten rock. " * 40)
