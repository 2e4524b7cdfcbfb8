"""Each job as a plain aiohttp program, which does nothing but send, parse and store.

Usage: floor.py run | floor.py serve PORT
"""

import asyncio
import os
import sqlite3
import sys
from hashlib import sha256
from pathlib import Path

import aiohttp
import uvloop
from msgspec.json import decode, encode

HEADERS = {"content-type": "application/json"}


async def post(session, body):
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    return await session.post(url, data=encode(body), headers=HEADERS)


async def ask(session, text):
    body = {"model": "gpt-6-luna", "messages": [{"role": "user", "content": text}]}
    return decode(await (await post(session, body)).read())["choices"][0]["message"]["content"]


async def stream(session, text, pieces):
    body = {"messages": [{"role": "user", "content": text}], "stream": True, "max_tokens": pieces}
    async for line in (await post(session, body)).content:
        if line.startswith(b"data: {") and (choices := decode(line[6:])["choices"]):
            yield choices[0]["delta"].get("content")


async def run():
    db = sqlite3.connect("floor.db")
    db.execute("CREATE TABLE IF NOT EXISTS replies (key BLOB PRIMARY KEY, text TEXT)")
    db.execute("CREATE TABLE IF NOT EXISTS results (input TEXT, passed INTEGER)")

    async def work(session, cases):
        for case in cases:
            key = sha256(case["input"].encode()).digest()
            found = db.execute("SELECT text FROM replies WHERE key = ?", (key,)).fetchone()
            if not found:
                found = [await ask(session, case["input"])]
                db.execute("INSERT INTO replies VALUES (?, ?)", (key, found[0]))
            db.execute(
                "INSERT INTO results VALUES (?, ?)", (case["input"], found[0] == case["expect"])
            )

    with Path("cases.jsonl").open("rb") as file, db:
        cases = map(decode, file)
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(work(session, cases) for _ in range(32)))


async def serve(port):
    from aiohttp import web

    async def relay(request):
        upstream = await post(session, decode(await request.read()))
        if upstream.content_type == "application/json":
            return web.Response(body=encode(decode(await upstream.read())), headers=HEADERS)
        response = web.StreamResponse(headers={"content-type": upstream.content_type})
        await response.prepare(request)
        async for chunk in upstream.content.iter_any():
            await response.write(chunk)
        return response

    async with aiohttp.ClientSession() as session:
        server = web.Server(relay, access_log=None)
        listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", int(port))
        await listener.serve_forever()


if __name__ == "__main__":
    uvloop.run({"run": run, "serve": serve}[sys.argv[1]](*sys.argv[2:]))
