"""`evalship view` over plain HTTP."""

import json
import re
import signal
import socket

import pytest

import evalship

OWN = "evals/reviews.eval.yaml"


def test_an_empty_project_says_which_command_to_run_and_gains_no_file(view, project):
    viewer = view()
    commands = {"/": "run", "/compare": "run", "/traces": "serve", "/failures": "serve"}
    for path, command in (
        commands | {"/audit": "run", "/review": "review --from logs.csv"}
    ).items():
        got = viewer.get(path)
        assert (got.status, f"evalship {command}<" in got.text) == (200, True), path
    assert not list(project.iterdir())
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", viewer.url)
    viewer.process.send_signal(signal.SIGINT)
    assert viewer.process.wait() == 0


def test_a_port_that_is_taken_is_one_clear_message(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = cli("view", "--port", taken.getsockname()[1])
    assert ran.code == 2
    assert "Choose another --port" in ran.err
    assert cli("view", "--port", 70000).code == 2


def test_no_other_site_can_read_it_or_act_through_it(traffic, view, project):
    viewer, path = view(), f"/traces/{traffic[2]}"
    cases = (project / "evals/reviews.jsonl").read_text()
    strangers = [
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "same-site"},
    ]
    for headers in strangers:
        got = viewer.get(path, **headers)
        assert (got.status, "live 3" in got.text) == (403, False)
    for headers in [*strangers, {}]:
        assert viewer.get(path, {"suite": OWN, "expect": "x"}, **headers).status == 403
    got = viewer.get(f"{path}?suite={OWN}&expect=x")
    assert "frame-ancestors 'none'" in got.headers["Content-Security-Policy"]
    assert got.headers["Cache-Control"] == "no-store"
    assert (project / "evals/reviews.jsonl").read_text() == cases


def test_only_the_printed_token_opens_it_unless_any_user_may(traffic, view):
    viewer, path = view(), f"/traces/{traffic[2]}"
    [cookie] = viewer.cookies
    viewer.cookies.clear()
    for query in ("", "?token=", f"?token={cookie.value[:-1]}", "?token=%C3%A9"):
        got = viewer.get(path + query)
        assert (got.status, "live 3" in got.text, len(viewer.cookies)) == (403, False, 0)
    assert viewer.get(path, Cookie=f"{cookie.name}=wrong").status == 403
    assert viewer.post(path, suite=OWN, expect="x").status == 403
    assert viewer.get(f"{path}?token={cookie.value}", Host="other.example").status == 403
    assert "live 3" in viewer.get(f"{path}?token={cookie.value}").text
    assert viewer.get(path).status == 200
    shared = view("--any-user")
    assert (shared.printed, shared.get(path).status) == (f"{shared.url}/", 200)


def test_a_conversation_is_promoted_up_to_the_chosen_turn(reviews, view, project):
    said = [("user", "live 1"), ("assistant", "positive"), ("user", "live 2")]
    chat = [{"role": role, "content": text} for role, text in said]
    client = evalship.Client("openai:small")
    path = f"/traces/{client.ask(chat).request_id}"
    client.flush()
    viewer = view()
    assert '<option value="2" selected>2. ' in viewer.get(path).text

    for turn, problem in (("3", "no turn 3"), ("0", "whole number"), ("x", "whole number")):
        got = viewer.post(path, suite=OWN, expect="positive", turn=turn)
        assert (got.status, problem in got.text) == (400, True)
    # After a mistake elsewhere, the form still has the turn that was chosen.
    assert '<option value="1" selected>1. ' in viewer.post(path, suite="none", turn="1").text
    for turn in "12":
        assert "Added case" in viewer.post(path, suite=OWN, expect="positive", turn=turn).text
    lines = (project / "evals/reviews.jsonl").read_text().splitlines()
    assert [json.loads(line)["input"] for line in lines[12:]] == ["live 1", chat]


def test_a_page_cannot_name_a_suite_outside_the_project(
    traffic, view, write, project, cli, monkeypatch
):
    keys = {"model": "openai:small", "cases": [{"input": "live 1"}]}
    outside = write("other.eval.yaml", keys | {"checks": [{"python": "code.py:check"}]})
    before = outside.read_text()
    (project / "app").mkdir()
    monkeypatch.chdir(project / "app")
    monkeypatch.setenv("EVALSHIP_HOME", str(project / ".evalship"))
    write("code.py", "def check(output): return True")
    assert cli("run", "../other.eval.yaml").code == 0  # Even a stored run does not make it ours.
    write("code.py", f"open({str(project / 'ran')!r}, 'w').close()\ndef check(output): return True")
    viewer = view()
    for name in (outside, "../other.eval.yaml", "evals/../../other.eval.yaml"):
        for got in (
            viewer.post(f"/traces/{traffic[0]}", suite=name, expect="x"),
            viewer.get(f"/audit?suite={name}"),
        ):
            assert (got.status, "not one of this project" in got.text) == (400, True)
    assert outside.read_text() == before
    assert not (project / "ran").exists()


@pytest.mark.parametrize("folder", [".old", "node_modules/package"])
def test_a_suite_that_run_would_not_find_is_never_loaded(folder, traffic, view, write, project):
    keys = {"model": "openai:small", "cases": [{"input": "live 1"}]}
    write(f"evals/{folder}/stray.eval.yaml", keys | {"checks": [{"python": "code.py:check"}]})
    code = f"open({str(project / 'ran')!r}, 'w').close()\ndef check(output): return True"
    write(f"evals/{folder}/code.py", code)
    viewer = view()
    assert viewer.get("/review").status == 200
    assert not (project / "ran").exists()
    assert "stray" not in viewer.get(f"/traces/{traffic[0]}").text


@pytest.mark.parametrize("stray", ["evals/.old/a.eval.yaml", "evals/.#a.eval.yaml", ".a.eval.yml"])
def test_a_hidden_suite_does_not_say_where_the_traces_are(stray, traffic, cli, write):
    write(stray, "trace: {url: [")
    ran = cli("failures")
    assert (ran.code, ran.err) == (0, "")
    assert "1 of 3 requests failed" in ran.out


def test_a_damaged_or_newer_run_leaves_the_rest_readable(reviews, cli, view, project):
    ids = [cli("run", "--json", "-").suite["run_id"] for _ in range(6)]
    files = [next(project.glob(f".evalship/runs/*/{id}.json")) for id in ids]
    header = json.loads(files[0].read_text())
    files[0].write_bytes(b"\xff{")
    files[1].write_text(json.dumps(header | {"format": header["format"] + 1}))
    files[2].write_text(json.dumps(header | {"gate": {"verdict": 7}}))
    files[3].with_suffix(".jsonl").write_bytes(b'[0, {"id": "\xff"}]\n')
    viewer = view()
    home = viewer.get("/").text
    assert "3 runs cannot be read" in home
    assert "Upgrade evalship" in home
    assert "Delete it" in viewer.get(f"/runs/{ids[0]}").text
    assert "12 cases cannot be read" in viewer.get(f"/runs/{ids[3]}").text
    assert "review 3" in viewer.get(f"/runs/{ids[5]}").text
    assert "A and B pass the same cases" in viewer.get("/compare").text

    (project / ".evalship/traces.db").write_bytes(b"not a database" * 99)
    for side in project.glob(".evalship/traces.db-*"):
        side.unlink()
    assert "cannot use" in viewer.get("/traces").text
    assert viewer.get("/").status == 200


def test_a_run_that_was_killed_shows_what_it_finished(reviews, cli, view, project):
    run = cli("run", "--json", "-").suite["run_id"]
    file = next(project.glob(".evalship/runs/*/*.json"))
    header = json.loads(file.read_text())
    header["summary"] = {"name": "reviews", "run_id": run, "total": 12}
    file.write_text(json.dumps(header))
    journal = file.with_suffix(".jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:5]))
    assert "5 of 12 cases passed: 41.7% so far" in view().get(f"/runs/{run}").text


def test_a_wrong_address_gets_a_page_that_says_why(traffic, view):
    viewer = view()
    statuses = {
        "/nowhere": 404,
        "/runs/..%2F..%2Fx": 404,
        "/compare?a=1&b=2": 404,
        "/traces/ffff": 404,
        "/failures?since=soon": 400,
        "/failures?by=1;DROP": 400,
        "/failures?suite=%27&show=x": 200,
        "/traces?q=%00%ff%22&before=": 200,
        f"/audit?suite={OWN}&skip=-1": 400,
    }
    assert {path: viewer.get(path).status for path in statuses} == statuses


def test_traces_come_a_page_at_a_time(reviews, view, cli):
    cli("run", "--repeat", 9)
    viewer = view()
    first = viewer.get("/traces?source=evals").text
    older = re.search(r'href="([^"]*)">Older', first)[1].replace("&amp;", "&")
    pages = [re.findall(r'href="/traces/(\w+)', text) for text in (first, viewer.get(older).text)]
    assert list(map(len, pages)) == [100, 8]
    assert len({*pages[0], *pages[1]}) == 108


def test_the_audit_never_calls_a_model(judged, cli, view, server):
    viewer, path = view(), "/audit?suite=evals/answers.eval.yaml"
    assert "evalship run evals/answers.eval.yaml" in viewer.get(path).text
    assert not server.calls
    cli("run")
    key = re.search(r'name="key" value="(\w+)', viewer.get(path).text)[1]
    assert viewer.post(path, key=key, grade="MAYBE").status == 400
    assert "2 of 4" in viewer.post(path, key=key, grade="PASS").text
    judged.write_text(judged.read_text().replace("polite?", "rude?"))
    assert "evalship audit evals/answers.eval.yaml" in viewer.get(path).text
    assert len(server.calls) == 4
