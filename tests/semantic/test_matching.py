import asyncio
import json
from threading import Event

import pytest

import evalship
from evalship.semantic.matching import worker
from scripted import chat, error

pytestmark = pytest.mark.real

ASKED = "ship 3 crates to Oslo"
AGAIN = "please ship three crates to Oslo"


def user(text):
    return {"role": "user", "content": text}


def test_a_paraphrase_gets_the_earlier_reply_and_says_so(client, server, cli, settle):
    shop = client()
    first, second = shop.ask(ASKED), shop.ask(AGAIN)
    assert (second.text, second.cache, second.matched) == (first.text, "semantic", ASKED)
    assert second.cached
    assert "".join(shop.stream(AGAIN)) == first.text
    assert len(server.calls) == 1
    settle()
    assert ASKED in cli("traces", second.request_id).out


def test_it_is_off_by_default_and_stores_no_question(client, on_disk, settle):
    shop = client(semantic=False)
    shop.ask(ASKED)
    settle()
    assert shop.ask(AGAIN).cache == "miss"
    assert not on_disk("crates")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ASKED, "ship 30 crates to Oslo"),
        ("how do I cancel", "how do I not cancel"),
        ("How do I lock my card?", "How do I unlock my card?"),
        ("Can I pay early?", "Should I pay early?"),
        ("What is my limit?", "What was my limit?"),
        ("How do I get a refund?", "How do I get a refund for a gift?"),
        ("track order", "hey, is there some way for me to cancel my order? thanks so much"),
        ("Why is my router blinking red?", "Router blinking green - why?"),
        ("Do you serve beer?", "do you serve beef"),
        ("Can I get a larger room?", "can i get a smaler room plz"),
        ("What is sodium sulfate for?", "what is sodium sulfite for"),
        ("How do I clean the tray?", "how do i clear the tray"),
        ("\u200b", "\u200b\u200b hello"),
        ("Wie schalte ich das Licht ein?", "Wie schalte ich das Licht aus?"),
        ("How do I change my address?", "¿Cómo cambio mi dirección?"),
        ("ᏅᏓᎩᏅᏏᏛ ᎠᎹ", "ᏅᏓᎩᏅᏏᏛ ᎦᏚ"),
        ("Ngifuna ukuthenga imoto", "Angifuni ukuthenga imoto"),
        ("[SEP] open it [CLS]", "[SEP] close it [CLS]"),
    ],
)
def test_a_near_miss_goes_to_the_model(client, first, second):
    shop = client()
    shop.ask(first)
    assert shop.ask(second).cache == "miss"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("How do I cancel?", "How can I cancel?"),
        ("How do I change my address?", "how do i chnage my adress"),
        ("track order", "hey, is there some way for me to keep track of my order? thanks so much"),
        ("Why is my router blinking red?", "Router blinking red - why?"),
        ("How do I change my address?", "how do i chamge my addreds"),
        ("How do I track my order?", "how can I track my order? 🙏"),
        ("¿Cómo cambio mi dirección?", "¿Cómo puedo cambiar mi dirección?"),
        ("如何修改我的地址？", "怎么修改我的地址？"),
    ],
)
def test_informal_questions_and_other_languages_hit(client, first, second):
    shop = client()
    shop.ask(first)
    assert shop.ask(second).matched == first


@pytest.mark.parametrize("sentences", [9, 20, 450])
def test_two_questions_behind_one_preamble_never_match(client, sentences):
    shop, preamble = client(), "Our shop has sold fine goods for many years. " * sentences
    shop.ask(preamble + "How do I open an account?")
    assert shop.ask(preamble + "How do I close an account?").cache == "miss"


def test_a_long_prompt_around_the_question_is_context(client):
    shop = client(prompt="Be brief. " * 2000 + '"{{ input }}" Thank you.')
    shop.ask(ASKED)
    assert shop.ask(AGAIN).matched == ASKED
    assert shop.ask("ship 30 crates to Oslo").cache == "miss"


def test_an_input_of_one_variable_is_the_question(client):
    shop = client(prompt="Do this: {{ order }}")
    shop.ask({"order": ASKED})
    assert shop.ask({"order": AGAIN}).matched == ASKED


def test_all_but_the_last_turn_must_be_equal(client, write):
    def prompt(system):
        return [{"system": system}, {"user": "{{ context }} {{ tone }} {{ input }}"}]

    def ask(text, model="openai:m", keys=None, history=(), **more):
        shop = client(model, **{"prompt": prompt("Be brief."), **(keys or {})})
        more = {"context": ["Ships sail daily."], "tone": "calm", **more}
        return shop.ask([*history, user(text)], **more).cache

    tool = {"type": "function", "function": {"name": "ship", "parameters": {}}}
    changes = [
        {"model": "openai:other"},
        {"keys": {"prompt": prompt("Be thorough.")}},
        {"keys": {"params": {"max_tokens": 9}}},
        {"keys": {"params": {"tools": [tool]}}},
        {"history": [user("hello"), {"role": "assistant", "content": "hi"}]},
        {"context": ["Ships sail weekly."]},
        {"tone": "stern"},
        {"keys": {"vars": {"customer": "not in the prompt"}}},
        {"files": [write("crate.png", b"\x89PNG\r\n\x1a\n")]},
    ]
    ask(ASKED)
    assert [ask(AGAIN, **change) for change in changes] == ["miss"] * len(changes)
    assert ask(f"can you {ASKED}") == "semantic"


def test_guards_run_on_a_semantic_hit(client, server):
    server.script("We are sorry")
    client().ask(ASKED)
    reply = client(checks=[{"forbid": ["sorry"]}]).ask(AGAIN)
    assert (reply.cache, reply.text) == ("miss", "answer 2")


def test_flagging_a_semantic_hit_evicts_its_reply(client):
    shop = client()
    shop.ask(ASKED)
    shop.flag(shop.ask(AGAIN).request_id)
    assert shop.ask(AGAIN).text == "answer 2"
    assert shop.ask("could you ship 3 crates to Oslo").matched == AGAIN


def test_a_flagged_answer_does_not_come_back_through_a_similar_question(client, server):
    server.reply = "wrong"
    shop = client()
    shop.ask(ASKED)
    shop.flag(shop.ask(AGAIN).request_id)
    assert [shop.ask(text).cache for text in (ASKED, AGAIN) * 2] == ["miss"] * 4
    shop.ask("could you ship 3 crates to Oslo")
    assert [shop.ask(text).cache for text in (ASKED, AGAIN)] == ["miss"] * 2


def test_evals_neither_read_it_nor_fill_it(client, server, cli, write, settle, on_disk):
    cases = [{"input": text, "expect": "x"} for text in (AGAIN, "How do I pay?")]
    keys = {"model": "openai:m", "cache": {"semantic": True}, "cases": cases}
    path = write("a.eval.yaml", keys)
    shop = evalship.Client.from_suite(path)
    shop.ask(ASKED)
    assert cli("run", path, "--json", "-").suite["cached"] == 0
    result = evalship.evaluate(
        lambda text: shop.ask(text).cache, [{"input": f"can you {ASKED}", "expect": "miss"}]
    )
    settle()
    assert result.score == 1
    assert not on_disk("How do I pay?")


def test_a_higher_threshold_misses_more(client):
    client().ask(ASKED)
    assert client(semantic={"threshold": 1}).ask(AGAIN).cache == "miss"


@pytest.mark.parametrize(
    ("ruling", "cache"),
    [
        ("SAME", "semantic"),
        ("**Same.**", "semantic"),
        ("DIFFERENT", "miss"),
        ("Not the same", "miss"),
        ("SAME or DIFFERENT", "miss"),
        ("", "miss"),
        (chat("SAME", "length"), "miss"),
        (error(400), "miss"),
    ],
)
def test_a_named_verifier_must_clearly_agree(client, server, ruling, cache):
    shop = client(semantic={"verifier": "careful", "threshold": 0}, models={"careful": "openai:v"})
    shop.ask(ASKED)
    server.script(ruling)
    assert shop.ask(AGAIN).cache == cache
    assert server.calls[1].body["model"] == "v"
    assert json.loads(server.calls[1].text) == {"first": ASKED, "second": AGAIN}


def test_half_a_character_is_the_request_s_fault_and_not_the_cache_s(client, caplog):
    with pytest.raises(evalship.RequestFailed, match="bad_request"):
        client().ask("ship \ud83d crates")
    assert "semantic" not in caplog.text


def test_when_lookups_pile_up_the_rest_miss_without_waiting(client, server, settle):
    client().ask(ASKED)
    shop, free = evalship.AsyncClient("openai:m", cache={"semantic": True}), Event()
    worker().start("write", free.wait)

    async def crowd():
        asking = {asyncio.create_task(shop.ask(AGAIN + "!" * n)) for n in range(20)}
        replies = []
        for finished in asyncio.as_completed(asking):
            replies.append(await finished)
            if len(replies) == 16:
                free.set()
        return [reply.cache for reply in replies]

    try:
        assert asyncio.run(asyncio.wait_for(crowd(), 25)) == ["miss"] * 16 + ["semantic"] * 4
    finally:
        free.set()
