import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalship
from scripted import chat, error


def limited(**limits):
    return {"id": "openai:m", "limits": limits}


def ask_all(client, count):
    async def main():
        return await asyncio.gather(*(client.ask(str(number)) for number in range(count)))

    return asyncio.run(main())


def test_concurrency_is_kept_across_clients_loops_and_threads(server):
    server.reply = chat("ok", delay=0.03)
    clients = [evalship.AsyncClient(limited(concurrency=3), params={"seed": n}) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask_all, clients, [6] * 4))
    assert (len(server.calls), server.most_at_once <= 3) == (24, True)


@pytest.mark.parametrize("limits", [{"requests_per_minute": 600}, {"concurrency": 1}])
def test_a_sync_call_inside_a_loop_does_not_wait_for_that_loops_calls(server, limits):
    server.reply = lambda call: "ok" if call.text == "sync" else chat("ok", delay=0.05)
    later, now = (
        kind(limited(**limits), cache="off") for kind in (evalship.AsyncClient, evalship.Client)
    )

    async def main():
        await later.ask("warm")
        waiting = asyncio.gather(*map(later.ask, "abc"))
        await asyncio.sleep(0.01)
        return [now.ask("sync").text, *now.stream("sync"), *(it.text for it in await waiting)]

    assert asyncio.run(main()) == ["ok"] * 5


def test_requests_are_spread_over_the_minute(server):
    began = time.monotonic()
    ask_all(evalship.AsyncClient(limited(requests_per_minute=1200)), 11)
    assert time.monotonic() - began >= 0.47


def test_tokens_count_as_the_provider_reports_them(server):
    server.reply = chat("ok", usage={"prompt_tokens": 900, "completion_tokens": 100})
    client = evalship.Client(limited(tokens_per_minute=600_000), params={"max_tokens": 1})
    began = time.monotonic()
    for number in range(5):
        client.ask(str(number))
    assert time.monotonic() - began >= 0.37


def test_waiting_in_line_is_not_a_timeout(server):
    client = evalship.AsyncClient(limited(requests_per_minute=120), timeout=0.9, retries=0)
    assert [reply.outcome for reply in ask_all(client, 3)] == ["ok"] * 3


def test_cancelled_requests_give_their_places_back(server):
    client = evalship.AsyncClient(limited(concurrency=1))
    server.script(chat("never", delay=60))

    async def main():
        stuck = [asyncio.create_task(client.ask(str(number))) for number in range(3)]
        while not server.calls:
            await asyncio.sleep(0.01)
        last = asyncio.create_task(client.ask("last"))
        await asyncio.sleep(0)  # So that it is in line behind the others.
        for task in stuck:
            task.cancel()
        return await last

    assert asyncio.run(main()).text == "ok"


def by_concurrency(server, headers):
    return lambda call: error(429, headers=headers) if server._open >= 3 else chat("ok", delay=0.02)


def by_rate(server, headers):
    """30 calls in each fifth of a second."""
    counts = {}

    def reply(call):
        window = call.time // 0.2
        counts[window] = counts.get(window, 0) + 1
        return error(429, headers=headers) if counts[window] > 30 else "ok"

    return reply


@pytest.mark.parametrize("headers", [None, {"retry-after": "0"}])
@pytest.mark.parametrize("kind", [by_concurrency, by_rate])
def test_a_suite_gets_through_a_rate_limited_server(server, cli, write, kind, headers):
    cases = [{"input": str(number), "expect": "ok"} for number in range(120)]
    write("a.eval.yaml", {"model": "openai:m", "cases": cases})
    server.reply = kind(server, headers)
    suite = cli("run", "a.eval.yaml", "--json", "-").suite
    assert (suite["passed"], suite["failure_shares"]) == (120, {})


def test_a_burst_of_client_calls_gets_through_too(server):
    server.reply = by_concurrency(server, None)
    assert len(ask_all(evalship.AsyncClient("openai:m"), 60)) == 60
    assert len(server.calls) < 3 * 60
