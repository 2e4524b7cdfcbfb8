"""A help bot: its own retriever, then the suite's prompt and guards."""

import re
from pathlib import Path

import evalship

NOTES = {
    "refunds": "A refund reaches your card five days after we get the parcel back.",
    "shipping": "Shipping is free on orders over 40 euros.",
    "warranty": "Every kettle has a warranty of two years.",
}

client = evalship.Client.from_suite(Path(__file__).with_name("help.eval.yaml"))


def words(text):
    return set(re.findall(r"\w{5,}", text.lower()))


def retrieve(question):
    return [{"id": id, "text": text} for id, text in NOTES.items() if words(text) & words(question)]


def answer(question):
    chunks = retrieve(question)
    return evalship.Output(client.ask(question, context=chunks).text, context=chunks)
