"""Which requests belong to an eval, and which stay production."""

import threading
from concurrent.futures import ThreadPoolExecutor

import evalship
from evalship.core.runtime import flush_all


def inputs(cli, *options):
    flush_all()
    return sorted(trace["input"] for trace in cli("traces", *options, "--json", "-").json["traces"])


def test_real_traffic_beside_a_running_eval_stays_production(server, cli):
    client, running, served = evalship.Client("openai:m"), threading.Event(), threading.Event()

    def app(text):
        running.set()
        assert served.wait(30)
        return client.ask(text).text

    with ThreadPoolExecutor() as pool:
        result = pool.submit(evalship.evaluate, app, [{"input": "a case", "expect": "ok"}])
        assert running.wait(30)
        client.ask("a user")
        served.set()
    assert (result.result().passed, result.result().calls) == (1, 1)
    assert (inputs(cli), inputs(cli, "--evals")) == (["a user"], ["a case"])


def test_a_targets_own_thread_skips_the_cache_under_a_gate(server, cli, write):
    app = """
        from concurrent.futures import ThreadPoolExecutor
        import evalship

        def answer(text):
            with ThreadPoolExecutor() as pool:
                return pool.submit(evalship.Client("openai:m").ask, text).result().text
        """
    write("evals/threaded.py", app)
    cases = [{"input": "Hi", "expect": "ok"}]
    write("evals/a.eval.yaml", {"target": {"python": "threaded.py:answer"}, "cases": cases})
    assert (cli("baseline").code, len(server.calls)) == (0, 5)
    server.reply = "no"
    assert cli("gate").code == 1


def test_a_guards_own_request_obeys_the_callers_no_store(server):
    moderator = evalship.Client("openai:moderator")
    client = evalship.Client("openai:m", checks=[lambda text: moderator.ask(text).text == "ok"])
    for _ in range(2):
        client.for_request({"Cache-Control": "no-store"}).ask("Hi")
    assert [call.body["model"] for call in server.calls] == ["m", "moderator"] * 2
