import json
import random
import re
import string
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import evalship
from evalship.core.secrets import forget, remember
from evalship.tracing import redact
from evalship.tracing.redaction import may_be_sensitive
from scripted import chat

KINDS = ("EMAIL_ADDRESS", "PHONE_NUMBER", "CREDIT_CARD", "IBAN_CODE", "US_SSN", "IP_ADDRESS")
FILLER = "The parcel was late and the box was wet. "

MASKED = {
    "pat@example.org": "[email]",
    "o'neil+shop@mail.example.co.uk": "[email]",
    "józef@przykład.pl": "[email]",
    "pat%40example.org": "[email]",
    "ｔａｒｏ＠ｅｘａｍｐｌｅ．ｊｐ": "[email]",
    "０９０－１２３４－５６７８": "[phone]",
    "０９０ー１２３４ー５６７８": "[phone]",
    "11010519491231002X": "[id]",
    "+44 20 7946 0958": "[phone]",
    "+14155550123": "[phone]",
    "(415) 555-0123 x12": "[phone]",
    "415.555.0123": "[phone]",
    "415\u2011555\u20110123": "[phone]",
    "06 12 34 56 78": "[phone]",
    "030/1234567": "[phone]",
    "017612345678": "[phone]",
    "my number: 91234567": "my number: [phone]",
    "my item, 07911 123456": "my item, [phone]",
    "my order. 07911 123456": "my order. [phone]",
    "for reference: 415-555-0123": "for reference: [phone]",
    "in case: +44 7911 123456": "in case: [phone]",
    "415-555-0123/415-555-0124": "[phone]/[phone]",
    "07911 123456/07911 123457": "[phone]/[phone]",
    "4155550123 4155550124": "[phone] [phone]",
    "card number is 4111 1111 1111 1112": "card number is [card]",
    "4111 1111 1111 1111": "[card]",
    "4111\xa01111\xa01111\xa01111": "[card]",
    "3782-822463-10005": "[card]",
    "4111 1111 1111 1111 12/28 123": "[card] 12/28 123",
    "2027-01-02 4111111111111111": "2027-01-02 [card]",
    "order 4111111111111111": "order [card]",
    "GB82 WEST 1234 5698 7654 32": "[iban]",
    "de89370400440532013000": "[iban]",
    "account number 31926819": "account number [bank]",
    "078-05-1120": "[id]",
    "social security card 178051120": "social security card [id]",
    "SSN: 078051120": "SSN: [id]",
    "078-05-1120 415-555-0123": "[id] [phone]",
    "AB 12 34 56 C": "[id]",
    "CVV 737": "CVV [secret]",
    "cvc: 0123": "cvc: [secret]",
    "the security code is 737": "the security code is [secret]",
    "the 3 digits on the back are 737": "the 3 digits on the back are [secret]",
    "PIN 4821": "PIN [secret]",
    "my pin number is 4 8 2 1": "my pin number is [secret]",
    '{"cardPin": 4821}': '{"cardPin": [secret]}',
    "one-time code 482913": "one-time code [secret]",
    "born 1984-02-11": "born [date]",
    "DOB: 11/02/84": "DOB: [date]",
    "my date of birth is 11th of February 1984": "my date of birth is [date]",
    "birthday is Feb 11, 1984": "birthday is [date]",
    "14 Elm Road": "[address]",
    "14 elm road": "[address]",
    "221B Baker St, Flat 2": "[address]",
    "350 W. 42nd Street": "[address]",
    "1 Infinite Loop": "[address]",
    "Hauptstraße 5a": "[address]",
    "12 rue de la Paix": "[address]",
    "P.O. Box 1234": "[address]",
    "my address is Via Roma 7, 00100 Roma.": "my address is [address].",
    "my name is Ada Lovelace": "my name is [name]",
    "My name’s Ludwig van Beethoven,": "My name’s [name],",
    "my name is ada lovelace and": "my name is [name] and",
    "My name is Dr. Jane Doe,": "My name is [name],",
    "Last name: O'Neil.": "Last name: [name].",
    '{"full_name": "Ada K. Lovelace"}': '{"full_name": "[name]"}',
    "203.0.113.7:8080": "[ip]:8080",
    "2001:db8::8a2e:370:7334": "[ip]",
    "sk-proj-" + "aB3x" * 8: "[secret]",
    "ghp_" + "k7" * 18: "[secret]",
    "AKIA" + "Q7" * 8: "[secret]",
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl": "[secret]",
    "q8Zr2LmX9vT4bN7kP1sD6fH3jW5yC0aE": "[secret]",
    "Authorization: Bearer abcd.efgh": "Authorization: Bearer [secret]",
    "my password is hunter2": "my password is [secret]",
    "SECRET_KEY_BASE=abcd1234": "SECRET_KEY_BASE=[secret]",
    "my api key is abcd1234": "my api key is [secret]",
    "Password - Hunter2!": "Password - [secret]",
    '{"api_key": "two words"}': '{"api_key": "[secret]"}',
    "postgres://app:s3cret@db/shop": "postgres://app:[secret]@db/shop",
    "-----BEGIN RSA PRIVATE KEY-----\nMIIE\nowIB\n-----END RSA PRIVATE KEY-----": "[secret]",
    r'{"a": "card:\n4111111111111111"}': r'{"a": "card:\n[card]"}',
    r'{"a": "to\npat\u0040example.org"}': r'{"a": "to\n[email]"}',
}

READABLE = [
    "2027-01-02T10:28:54.123456Z",
    "2027-01-02 10:28:54",
    "31.12.2026 - 02.01.2027",
    "12/31/2026 9:30",
    "1999-2004",
    "$1,234,567.89",
    "1.234.567,89 €",
    "EUR 1 234 567",
    "12345.67",
    "3.14159265358",
    "5168 - 4043 = 1125",
    "1234567 + 7654321",
    "50 000 - 60 000",
    "17179869184 bytes",
    "my account balance is 1250000",
    "my card was charged 1250000",
    "Chrome 120.0.6099.109",
    "ref. 4155550123",
    "shipping 4821",
    "2 Google Drive files",
    "Top 10 Wall Street banks",
    "my PIN failed 3 times",
    "my PIN was refused for $300",
    "error code 404",
    "born in 1984",
    "a 5 mile road",
    "2 cars on the street",
    "the 3 Musketeers close",
    "my address is wrong on 2 orders",
    "my email address is on page 2",
    "my name is wrong on the card",
    '{"name": "get_weather"}',
    "file name: report",
    "orders 4155550123/4155550124",
    "order 4155550123",
    "Order number: 112-3456789-1234567",
    "#1234567890",
    "ORD-2027-0012345",
    "48213377",
    "invoice no. 2027/001234",
    "v10.2.14.1",
    "94107-1234",
    "550e8400-e29b-41d4-a716-446655440000",
    "da39a3ee5e6b4b0d3255bfef95601890afd80709",
    "lodash@4.17.21",
    "std::vector and items[1::2]",
    "max_tokens: 4096",
    "the bearer instrument",
    "the token is expired",
    "２０２６－０３－０２に１２００円",
    "order 110105194912310021",
    "card_payment_wrong_exchange_rate",
    "/src/main/java/com/Example/OrderServiceImpl2Test",
    r'{"a": "caf\u00e9\n50%20"}',
]


@pytest.mark.parametrize("padding", ["", FILLER * 30], ids=["short", "long"])
def test_identifiers_and_secrets_become_their_kind(padding):
    for text, masked in MASKED.items():
        assert (
            redact(f"{padding}See {text} ok. {padding}") == f"{padding}See {masked} ok. {padding}"
        )
        assert may_be_sensitive(json.dumps(text, ensure_ascii=False).encode()), text


@pytest.mark.parametrize(
    ("labels", "value", "mask"),
    [
        (
            "password passphrase pwd secret token api_key access_key private_key",
            "hunter2",
            "secret",
        ),
        ("cvv cv2 pin otp security_code verification_code auth_code 2fa_code", "4821", "secret"),
        ("born birthdate dob d.o.b", "1984-02-11", "date"),
        ("first_name last_name middle_name given_name surname customer_name", "Ada", "name"),
        ("patient_name guest_name recipient_name legal_name holder_name name", "Ada", "name"),
    ],
)
def test_each_label_gives_its_value_away_in_any_letter_case(labels, value, mask):
    for label in (*labels.split(), *labels.upper().split()):
        assert redact(f"{label}: {value}") == f"{label}: [{mask}]"


def test_dates_prices_and_order_numbers_stay_readable():
    assert [redact(f"See {text} ok.") for text in READABLE] == [f"See {t} ok." for t in READABLE]


def test_public_identifiers_of_every_kind_are_masked(data):
    spans, masked = Counter(), Counter()
    for row in map(json.loads, (data / "pii/presidio_synth.jsonl").read_bytes().splitlines()):
        result = redact(row["text"])
        for span in row["spans"]:
            # Half a number left in the text is a leak too.
            value, text = span["value"], row["text"]
            halves = value[: len(value) // 2], value[len(value) // 2 :]
            is_birth = span["type"] == "DATE_TIME" and re.search(
                "born|birth", text[: span["start"]]
            )
            kind = "BIRTH" if is_birth and "/" in value else span["type"]
            spans[kind] += 1
            masked[kind] += all(result.count(it) < text.count(it) for it in halves)
    print({kind: f"{masked[kind]}/{spans[kind]}" for kind in spans})
    assert all(masked[kind] >= 0.98 * spans[kind] > 0 for kind in (*KINDS, "BIRTH"))
    assert masked["DATE_TIME"] == masked["AGE"] == 0


def test_public_sums_and_dates_are_left_alone(data):
    for name, fields in (
        ("routing/gsm8k_small_large.jsonl", ("input", "large_output")),
        ("bbh/date_understanding.direct.jsonl", ("input",)),
    ):
        rows = map(json.loads, (data / name).read_bytes().splitlines())
        assert [row[key] for row in rows for key in fields if redact(row[key]) != row[key]] == []


def test_made_up_numbers_are_masked_and_made_up_amounts_are_not():
    chance = random.Random(1)

    def fill(form):
        return "".join(chance.choice(string.digits) if char == "#" else char for char in form)

    def card(form):
        start = fill(form)
        digits = [int(char) for char in reversed(start) if char.isdigit()]
        total = sum(sum(divmod(2 * d, 10)) for d in digits[::2]) + sum(digits[1::2])
        return f"{start}{-total % 10}"

    def iban():
        account = fill("#" * 18)
        return f"DE{98 - int(account + '131400') % 97:02}{account}"

    phones = ["+49 ### #######", "(###) ###-####", "###-###-####", "07### ######", "+33#########"]
    cards = ["4### #### #### ###", "51##-####-####-###", "37## ###### ####", "6011###########"]
    plain = ["$#,###.##", "1#/0#/20##", "20##-0#-1#", "order ##########", "INV-########", "####.##"]
    for _ in range(200):
        address = ".".join(str(chance.randrange(256)) for _ in range(4))
        private = [*map(fill, phones), *map(card, cards), iban(), fill("###-##-####"), address]
        for value in private:
            assert not any(map(str.isdigit, redact(f"It is {value}, thanks."))), value
        for value in map(fill, plain):
            assert redact(f"It is {value}, thanks.") == f"It is {value}, thanks."


pieces = st.sampled_from([*MASKED, *READABLE, "\n", "\\n", '"', "é", FILLER, FILLER * 9])


@given(st.lists(pieces | st.text(max_size=8), max_size=5).map("".join))
def test_the_quick_test_never_lets_through_what_would_be_masked(text):
    assert may_be_sensitive(json.dumps(text, ensure_ascii=False).encode()) or redact(text) == text


@given(st.lists(st.tuples(st.sampled_from(list(MASKED)), st.integers(0, 20)), max_size=8))
def test_masking_does_not_depend_on_where_in_a_long_text_a_thing_is(parts):
    text, expected = (
        "".join(f"See {show(value)} ok. {FILLER * gap}" for value, gap in parts)
        for show in (str, MASKED.get)
    )
    assert redact(text) == expected


@pytest.mark.parametrize(("edge", "gap"), [(4096, ""), (4096 + 480, ""), (3000, "\n\n")])
def test_a_thing_is_masked_across_the_edge_of_a_remembered_block(edge, gap):
    filler = FILLER * 130
    for value, masked in MASKED.items():
        for shift in range(0, len(value) + 6, 4):
            before = f"{filler[: edge - shift - 5]}{gap} See"
            assert redact(f"{before} {value} ok. {filler}") == f"{before} {masked} ok. {filler}"


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "1",
        "1 ",
        "a@",
        "a.",
        "1.",
        "1,",
        "(1",
        "f:",
        "aB3",
        "://",
        "key=",
        "GB82",
        "a'",
        "pin ",
        "born ",
        "1 A ",
        "name: A ",
        "address: ",
        "weg",
    ],
)
def test_a_long_hostile_text_is_masked_to_its_end(unit):
    # A pattern that backtracked would take many minutes here.
    assert redact(f"{unit * (200_000 // len(unit))} pat@example.org").endswith(" [email]")


@pytest.mark.parametrize("as_input", [False, True])
def test_a_private_variable_is_masked_wherever_the_prompt_puts_it(server, traces, as_input):
    private = {
        "cvv": "737",
        "userPin": 4821,
        "date_of_birth": "1984-02-11",
        "name": "Ada Lovelace",
        "address": {"line": "The Old Mill", "town": "Ockham"},
    }
    fields = {**private, "plan": "pro", "order": "A-737x"}
    client = evalship.Client("openai:m", prompt=" ".join(f"{{{{ {name} }}}}" for name in fields))
    reply = client.ask(fields) if as_input else client.ask("Hi", vars=fields)
    [trace] = traces(reply.request_id)
    kept = json.dumps([trace[key] for key in ("input", "vars", "messages")])
    assert not re.search(r"737\b|4821|1984|Ada|Mill|Ockham", kept) and "pro A-737x" in kept
    assert "737 4821 1984-02-11 Ada Lovelace" in server.calls[0].text


@pytest.mark.parametrize("sentences", [0, 100, 1000])
def test_an_objects_private_fields_are_masked_in_a_prompt_of_any_length(server, traces, sentences):
    class Customer(BaseModel):
        street: str = "The Old Mill"
        cookie: dict = {"session": "plumcake"}
        plan: str = "pro"

    client = evalship.Client("openai:m", prompt=FILLER * sentences + "To {{ customer.street }}.")
    reply = client.ask("Hi", vars={"customer": Customer(), "labels": {True: "yes"}})
    [trace] = traces(reply.request_id)
    masked = {"street": "[address]", "cookie": "[secret]", "plan": "pro"}
    assert trace["vars"] == {"customer": masked, "labels": {"True": "yes"}}
    assert "Mill" not in json.dumps(trace)


@pytest.mark.parametrize("as_input", [False, True])
def test_a_private_field_in_a_list_is_masked_where_it_is_repeated(server, traces, as_input):
    server.reply = "Ada Lovelace has seat aisle."
    fields = {"party": [{"full_name": "Ada Lovelace", "seat": "aisle"}]}
    client = evalship.Client("openai:m", prompt="Seat {{ party[0].full_name }}.")
    reply = client.ask(fields) if as_input else client.ask("Hi", vars=fields)
    [trace] = traces(reply.request_id)
    assert trace["output"] == "[name] has seat aisle." and "Ada" not in json.dumps(trace)


@pytest.mark.parametrize("name", ["cvv", "pin", "dob", "birthday", "street", "surname", "otp"])
def test_a_short_request_has_its_private_variable_masked(server, traces, name):
    reply = evalship.Client("openai:m").ask("Hi", vars={name: "Value"})
    [trace] = traces(reply.request_id)
    assert trace["vars"][name].startswith("[")


def test_a_value_that_is_masked_once_is_masked_throughout_its_trace(server, traces):
    arguments = json.dumps({"street": "Elm 14", "name": "Ada Lovelace", "size": "large"})
    call = {"id": "1", "type": "function", "function": {"name": "ship", "arguments": arguments}}
    server.reply = chat("Thanks Jane Doe: 737 and 4821 noted.", "tool_calls", tool_calls=[call])
    turns = ["Hi, my name is Jane Doe", "Jane Doe, what is your CVV?", "737"]
    roles = ["user", "assistant", "user"]
    input = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
    client = evalship.Client("openai:m", prompt=[{"system": "{{ pin }}"}, {"user": "{{ input }}"}])
    [trace] = traces(client.ask(input, pin=["4821"]).request_id)
    kept = json.dumps([trace[key] for key in ("input", "messages", "output", "tool_calls")])
    assert not re.search("Jane|737|4821|Elm|Ada", kept) and "large" in kept
    assert trace["output"] == "Thanks [name]: [secret] and [secret] noted."


def test_a_repeated_text_loses_a_secret_that_became_known_since(server, traces):
    client, text = evalship.Client("openai:m", cache="off"), f"Use plumcake42. {FILLER * 60}"
    client.ask(text)
    assert "plumcake42" in json.dumps(traces())
    remember("plumcake42")
    try:
        id = client.ask(text).request_id
        [trace] = [one for one in traces() if one["request_id"] == id]
    finally:
        forget("plumcake42")
    assert "plumcake42" not in json.dumps(trace)
    assert "Use [secret]." in json.dumps(trace)
