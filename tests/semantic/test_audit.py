import pytest

from scripted import error

PAIRS = [
    {"a": "How do I cancel?", "b": "How can I cancel?", "same": True},
    {"a": "How do I cancel?", "b": "What is the capital of Peru?", "same": True},
    {"a": "How do I cancel?", "b": "How do I not cancel?", "same": False},
    {"a": "ship 3 crates", "b": "ship 30 crates", "same": False},
    {"a": "Where is my order?", "b": "where is my order", "same": False},
]


@pytest.mark.real
def test_an_audit_gives_rates_false_hits_and_the_trade_off(cli, write, project):
    ran = cli("cache", "audit", write("pairs.jsonl", PAIRS).name, "--json", "-")
    assert (ran.code, ran.json["hit_rate"], ran.json["false_hit_rate"]) == (0, 1 / 2, 1 / 3)
    assert [pair["where"] for pair in ran.json["wrongly_served"]] == ["pairs.jsonl:5"]
    assert "50% (9–91%)" in ran.err
    assert "b  where is my order" in ran.err
    assert "1 not near" in ran.err
    assert len(ran.json["thresholds"]) > 4
    assert not (project / ".evalship").exists()


@pytest.mark.real
def test_a_spreadsheet_of_pairs_works_and_a_missing_kind_is_unknown(cli, write):
    path = write("pairs.csv", "\ufeffA;B;Same\r\nHow do I cancel?;How can I cancel?;TRUE\r\n\r\n")
    found = cli("cache", "audit", path, "--json", "-").json
    assert (found["hit_rate"], found["false_hit_rate"]) == (1, None)


@pytest.mark.real
def test_an_audit_takes_the_verifier_of_a_suite(cli, write, server):
    server.reply = "SAME"
    suite = write("a.eval.yaml", "models: {v: openai:v}\ncache: {semantic: {verifier: v}}")
    found = cli("cache", "audit", write("p.jsonl", PAIRS), "--suite", suite, "--json", "-").json
    assert (found["verifier"], found["false_hits"], len(server.calls)) == ("v", 2, 3)


@pytest.mark.real
def test_a_verifier_that_fails_is_not_a_perfect_score(cli, write, server):
    server.reply = error(401)
    ran = cli("cache", "audit", write("pairs.jsonl", PAIRS), "--verifier", "openai:v")
    assert (ran.code, ran.out) == (3, "")
    assert "the verifier failed with auth" in ran.err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([PAIRS[0], {"a": "x", "same": True}], 'pairs.jsonl:2: this row has no "b"'),
        ([{"a": "x", "b": " ", "same": True}], 'pairs.jsonl:1: this row has no "b"'),
        ([{"a": "x", "b": "y", "same": "maybe"}], 'pairs.jsonl:1: "same" is "maybe"'),
        ("", "pairs.jsonl: there are no pairs"),
        ("{broken\n", "pairs.jsonl:1"),
    ],
)
def test_bad_pairs_are_refused_by_line(cli, write, rows, message):
    ran = cli("cache", "audit", write("pairs.jsonl", rows).name)
    assert ran.code == 2
    assert message in ran.err


@pytest.mark.real
def test_everyday_questions_hit_and_their_near_misses_do_not(cli, data):
    found = cli("cache", "audit", data.parent / "semantic_pairs.jsonl", "--json", "-").json
    assert found["hit_rate"] >= 0.82
    assert found["false_hit_rate"] <= 0.01
