"""What a bulk job costs on its own machine, when its server answers at once."""

import asyncio
import contextlib
import functools
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from aiohttp import web

from benchmarks import data, output
from benchmarks.options import Rows, Turns
from benchmarks.timing import Timed, race, wall_time

_LETTERS = "abcdefghijklmnopqrstuvwxyz"


@functools.lru_cache(maxsize=4096)
def _logprobs(token: str, alternatives: int) -> str:
    """Return one token's entry, in the form that OpenAI and vLLM give it."""

    def entry(text: str, logprob: float) -> dict[str, Any]:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    others = [entry(f" {letter * 4}", -3.0123456789 - rank) for rank, letter in enumerate(_LETTERS[: alternatives - 1])]
    return json.dumps(entry(token, -0.5123456789) | {"top_logprobs": [entry(token, -0.5123456789), *others]})


async def _answer(request: web.Request, *, has_logprobs: bool) -> web.Response:
    body = await request.json()
    words = re.findall(r"Use these words: (.*)", body["messages"][-1]["content"]) or ["nothing"]
    text, logprobs = f"Last week we spoke about {words[0].replace(', ', ' and ')} at the market.", "null"
    if has_logprobs and body.get("logprobs"):
        entries = (_logprobs(token, body["top_logprobs"]) for token in re.findall(r" ?\w+|\W", text))
        logprobs = f'{{"content": [{", ".join(entries)}]}}'
    choice = f'{{"message": {json.dumps({"content": text})}, "finish_reason": "stop", "logprobs": {logprobs}}}'
    usage = json.dumps({"prompt_tokens": 250, "completion_tokens": 15})
    return web.json_response(text=f'{{"choices": [{choice}], "usage": {usage}}}')


@contextlib.contextmanager
def _serving(*, has_logprobs: bool) -> Iterator[str]:
    """Yield the address of a server on loopback, whose every reply has the keywords."""
    app, loop = web.Application(), asyncio.new_event_loop()
    app.router.add_post("/v1/chat/completions", functools.partial(_answer, has_logprobs=has_logprobs))
    runner = web.AppRunner(app, access_log=None)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()


def _requests(rows: int) -> Iterator[data.Row]:
    """Each row has three keywords of its own, so that no cache and no search for duplicates can save work."""
    draw = random.Random(0)
    for _ in range(rows):
        words = ["".join(draw.choices(_LETTERS, k=7)) for _ in range(3)]
        yield {"keywords": [words[0].title(), words[1], f"fresh {words[2]}"]}


def _job(command: list[str]) -> Timed[Any]:
    def clock() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    return wall_time(lambda: subprocess.run(command, check=True, capture_output=True), clock)


def server_job(
    rows: Rows = 20_000,
    turns: Turns = 1,
    other: Annotated[str | None, typer.Option(help="The `keystitch` program of another release, to compare.")] = None,
) -> None:
    """Time `keystitch generate --server` in CPU seconds, from its start to a finished file. The server is not timed."""
    programs = {"this": str(Path(sys.executable).with_name("keystitch"))} | ({"other": other} if other else {})
    table: dict[str, dict[str, output.Cell]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        data.write_jsonl(requests := f"{scratch}/requests.jsonl", _requests(rows))
        for name, has_logprobs in {"text alone": False, "with 20 log-probabilities a token": True}.items():
            with _serving(has_logprobs=has_logprobs) as url:

                def job(program: str, url: str = url) -> Timed[Any]:
                    out = f"{tempfile.mkdtemp(dir=scratch)}/texts.jsonl"
                    return _job([program, "generate", requests, "--server", url, "--model", "any", "--out", out])

                times = race({one: functools.partial(job, program) for one, program in programs.items()}, turns)
            table[name] = {one: rows / timed.seconds for one, timed in times.items()}
    output.table(f"Rows a CPU second, over {rows:,} rows", table)
