"""A model behind a server: many rows at once, each on a thread of its own."""

import queue
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from keystitch.errors import KeystitchError, RowError
from keystitch.inference.engines.base import Candidate, Result
from keystitch.inference.engines.server.endpoint import Endpoint
from keystitch.inference.engines.server.repair import Repairer
from keystitch.models.served import ServerConfig
from keystitch.requests.request import Request


class ServerEngine:
    precision: str | None = None
    has_relations = False

    def __init__(self, decoding: ServerConfig) -> None:
        self.settings, self.server = decoding.settings, decoding.server
        self.examples, self.endpoint = decoding.examples, Endpoint(decoding)

    @property
    def usage(self) -> Counter[str]:
        return self.endpoint.client.usage

    def _texts(self, request: Request) -> Result:
        if request.relations:
            return RowError("unsupported", "a server cannot honour relations. They need reseal, with an identifier.")
        texts: list[Candidate] = []
        try:
            while len(texts) < self.settings.outputs:
                earlier = [one.text for one in texts]
                texts.append(Repairer(self.endpoint, request, self.settings, self.examples, earlier).run())
        except RowError as error:
            if not texts:
                return error
        return sorted(texts, key=lambda one: -(one.score or 0))

    def _may_start(self, under_way: int) -> bool:
        """Near `max_calls`, a row starts only if those under way can all finish, so that few calls are wasted."""
        limit, most = self.server.max_calls, self.server.calls_per_row * self.settings.outputs
        if under_way and limit and self.usage["calls"] + (under_way + 1) * most > limit:
            return False
        return under_way < self.server.concurrency

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Result]]:
        waiting, client, under_way = deque(enumerate(requests)), self.endpoint.client, 0
        finished: queue.SimpleQueue[tuple[int, Result | BaseException]] = queue.SimpleQueue()

        def work(index: int, request: Request) -> None:
            try:
                finished.put((index, self._texts(request)))
            except BaseException as error:
                finished.put((index, error))

        client.halt = None
        try:
            while under_way or (waiting and not client.halt):
                while waiting and not client.halt and self._may_start(under_way):
                    # A daemon, so that Ctrl-C does not wait for a slow reply.
                    threading.Thread(target=work, args=waiting.popleft(), daemon=True).start()
                    under_way += 1
                index, result = finished.get()
                under_way -= 1
                if isinstance(result, list | RowError):
                    yield index, result
                else:
                    client.halt = client.halt or result
        finally:
            if under_way:
                client.halt = KeystitchError("interrupted")
        if client.halt:
            raise client.halt
