"""A stand-in for an OpenAI-compatible server, on loopback, whose model is a function and whose faults are scripted."""

import contextlib
import json
import re
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def error(status, message):
    return status, {}, {"error": {"message": message}}


def asked_words(body):
    prompt = body.get("prompt") or [turn["content"] for turn in body["messages"] if turn["role"] == "user"][-1]
    listed = re.findall(r"(?:Use these words|Words): (.*)", prompt)
    return listed[-1].split(", ") if listed and listed[-1] != "hello" else []  # that one tests the server's health


def obedient(words, prefix, body):
    return "We saw " + " and ".join(words) + "."


def forgetful(words, prefix, body):
    """It writes no keyword but the first, unless it is told what is missing."""
    if prefix:
        return " at last."
    return obedient(words if "It lacks" in json.dumps(body) else words[:1], prefix, body)


class StandIn:
    """`dialect` is `plain`, which has only the chat route and rejects what is not in the standard, `llama`, `vllm`,
    `sglang`, `completions`, which has that route beside a plain one, or `ollama`, whose completions route wraps its
    prompt as a chat turn."""

    def __init__(self, write, dialect):
        self.write, self.dialect, self.key = write, dialect, None
        self.fault = lambda words, body: None
        """Gives a status, headers and perhaps a body, for a call that is to fail. An iterator is sent in pieces."""
        self.calls, self.answered, self.keys, self.headers = [], 0, set(), []
        self.context = None
        """With this, a prompt's words and turns are counted as tokens, and a longer prompt is cut to so many."""

    def rows_asked(self):
        return [words[0] for words in map(asked_words, self.calls) if words]

    def _content(self, body):
        words, last = asked_words(body), body["messages"][-1] if "messages" in body else None
        if last is None:
            if self.dialect == "ollama":
                return self.write(words, "", body)
            prefix = re.split("Sentence:|Answer:", body["prompt"])[-1].strip()
            return " " * (not prefix) + self.write(words, prefix, body) if words else "ur"
        field = {"llama": body.get("grammar"), "sglang": body.get("ebnf")}
        if grammar := field.get(self.dialect) or (self.dialect == "vllm" and body.get("structured_outputs", {})):
            literals = re.findall(
                r'"([^" ][^"]*)"(?=[)|]| \||$)', grammar["grammar"] if self.dialect == "vllm" else grammar
            )
            return literals[0] if not words else f"Masked {' then '.join(literals)}."
        prefix = last["content"] if self._continues(body) else ""
        if words:
            own = self.write(words, prefix, body)
        else:
            own = (" what?" if self.context else "ur five") if prefix else "Hello."
        return prefix + own if self.dialect == "llama" and isinstance(own, str) else own

    def _continues(self, body):
        is_told = self.dialect in ("vllm", "sglang") and body.get("continue_final_message")
        return body["messages"][-1]["role"] == "assistant" and (is_told or self.dialect == "llama")

    def _prompt_tokens(self, body):
        if "prompt" in body:
            return len(body["prompt"].split()) + 9 * (self.dialect == "ollama")
        turns = sum(len(turn["content"].split()) + 4 for turn in body["messages"])
        return min(self.context, turns + (-2 if self._continues(body) else 2))

    def reply(self, route, body):
        is_plain = self.dialect in ("plain", "completions")
        if route not in ("/v1/chat/completions", *["/v1/completions"] * (self.dialect in ("completions", "ollama"))):
            return 404, {}, {"error": {"message": "no such route"}}
        standard = {"model", "messages", "max_tokens", "temperature", "top_p", "seed", "prompt", "stop"}
        if is_plain and (unknown := sorted(body.keys() - standard)):
            return 400, {}, {"error": {"message": f"Unrecognized request argument: {unknown[0]}"}}
        self.calls.append(body)
        if fault := self.fault(asked_words(body), body):
            return (*fault, {"error": {"message": "scripted fault"}})[:3]
        choice = content = self._content(body)
        if isinstance(content, str):
            choice = {"message": {"content": content}} if "messages" in body else {"text": content}
            tokens = [*re.findall(r"\s?\w+|\W", content.removeprefix(self._echo(body))), ""]
            tops = [{"token": token, "logprob": -3.0} for token in (" near", " It", ".", " bright")]
            if body.get("logprobs"):
                steps = [{"token": token, "logprob": -0.5, "top_logprobs": tops} for token in tokens]
                choice["logprobs"] = {"content": steps}
        self.answered += 1
        usage = {"prompt_tokens": self._prompt_tokens(body) if self.context else 10, "completion_tokens": 3}
        return 200, {}, {"choices": [{"finish_reason": "stop", **choice}], "usage": usage}

    def _echo(self, body):
        last = body["messages"][-1] if self.dialect == "llama" else {"role": None}
        return last["content"] if last["role"] == "assistant" else ""


@contextlib.contextmanager
def serving(write=obedient, dialect="vllm"):
    server = StandIn(write, dialect)

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.headers.append(self.headers)
            server.keys.add(key := self.headers["Authorization"].removeprefix("Bearer "))
            if server.key not in (None, key):
                status, headers, content = 401, {}, {"error": {"message": f"Incorrect API key provided: {key}"}}
            elif self.path.endswith("/v1/models"):
                status, headers, content = 200, {}, {"data": [{"id": "tiny"}]}
            else:
                status, headers, content = server.reply(urlsplit(self.path).path, json.loads(body or "{}"))
            with contextlib.suppress(OSError):
                self.send_response(status)
                for name, value in {"Content-Type": "application/json", "retry-after-ms": "1", **headers}.items():
                    if value:
                        self.send_header(name, value)
                self.end_headers()
                for piece in content if isinstance(content, Iterator) else [json.dumps(content).encode()]:
                    self.wfile.write(piece)

        do_GET = do_POST = answer

        def log_message(self, *arguments):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

    with Listener(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}/v1"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            listener.shutdown()
