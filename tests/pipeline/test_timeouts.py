"""Calls share one timer, and each still has a deadline of its own."""

import asyncio
import gc
import weakref

import evalship
from scripted import chat


def test_calls_that_begin_at_different_times_each_time_out(server):
    server.reply = chat("late", delay=60)
    client = evalship.AsyncClient("openai:m", timeout=0.2, retries=0)

    async def outcome(wait):
        await asyncio.sleep(wait)
        try:
            await client.ask("hello")
        except evalship.RequestFailed as failure:
            return failure.outcome, asyncio.current_task().cancelling()

    async def main():
        return await asyncio.gather(*map(outcome, (0, 0, 0.1, 0.15, 1)))

    for _ in range(2):  # A new loop needs a new timer.
        assert asyncio.run(main()) == [("timeout", 0)] * 5


def test_the_deadline_of_a_call_that_has_ended_cancels_nothing(server):
    server.reply = chat("late", delay=60)
    server.script("quick")
    client = evalship.AsyncClient("openai:m", timeout=2, retries=0)

    async def main():
        reply = await client.ask("first")
        # This one is due later, so the first call's time has passed once it has failed.
        [later] = await asyncio.gather(client.ask("second"), return_exceptions=True)
        return reply.text, later.outcome

    assert asyncio.run(main()) == ("quick", "timeout")


def test_timeouts_of_many_lengths_do_not_keep_closed_loops(server):
    loops = weakref.WeakSet()

    async def ask(timeout):
        loops.add(asyncio.get_running_loop())
        await evalship.AsyncClient("openai:m", timeout=timeout, cache=False).ask("hello")

    for number in range(40):
        asyncio.run(ask(60 + number))
    gc.collect()
    assert len(loops) < 20
