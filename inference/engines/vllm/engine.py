"""Local weights in vLLM, under the same repair as a server's."""

import atexit
import itertools
import weakref
from collections import Counter
from collections.abc import Sequence

from keystitch.errors import UsageError, first_line
from keystitch.inference.engines.repair.engine import RepairEngine
from keystitch.inference.engines.repair.replies import read_reply
from keystitch.inference.engines.repair.writer import SamplingParams, Writer
from keystitch.inference.engines.vllm.core import GPU_MEMORY_SHARE, Call, Core, engine_arguments
from keystitch.inference.engines.vllm.prompting import TokenFormat
from keystitch.inference.engines.vllm.steering import SteeredWriter
from keystitch.models import export
from keystitch.models.decoding import GenerationConfig
from keystitch.requests.prompts import Message
from keystitch.requests.request import Request

#: Rows that are under way for each place in vLLM's batch, so that its queue lasts while finished rows are verified.
_ROWS_PER_PLACE = 2


class VllmEngine(RepairEngine):
    def __init__(self, decoding: GenerationConfig, batch_size: int | None) -> None:
        super().__init__(decoding.settings)
        self.decoding, self.format, self._rows = decoding, TokenFormat(decoding), itertools.count()
        own = {"dtype": decoding.settings.precision, "gpu_memory_utilization": GPU_MEMORY_SHARE * decoding.memory_share}
        self.core = Core(engine_arguments(export.plain_folder(decoding.bundle), own | dict(decoding.vllm)))
        # At exit, multiprocessing waits for vLLM's process. Registered after that, this runs before it.
        atexit.register(weakref.finalize(self, self.loop.close, self.core.close))
        try:
            self.loop.wait_for(self.core.start())
        except Exception as error:  # vLLM raises whatever its configuration, its loader or the GPU does
            advice = "Its log has the details. Change the recipe's vllm section, or give --backend torch."
            raise UsageError(f"vLLM did not start ({first_line(error)}). {advice}") from error
        self.has_chat = self.format.has_chat
        self.precision = str(self.core.engine.model_config.dtype).removeprefix("torch.")
        self._capacity = batch_size or _ROWS_PER_PLACE * self.core.engine.vllm_config.scheduler_config.max_num_seqs

    @property
    def usage(self) -> Counter[str]:
        return self.core.usage.copy()

    def writer(self, request: Request) -> Writer:
        return SteeredWriter(self.core, self.format, request, next(self._rows))

    async def _reply(self, messages: Sequence[Message], params: SamplingParams) -> str:
        """A question goes before all rows, since the caller waits for it."""
        output = await self.core.complete(Call(self.format.conversation(messages), params, self.format.end_tokens))
        return read_reply("", self.format.decode(output.tokens), (), output.finish_reason).text

    def _may_start(self, under_way: int) -> bool:
        return under_way < self._capacity
