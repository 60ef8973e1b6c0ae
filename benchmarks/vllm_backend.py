"""The vLLM backend against what people do with vLLM alone: prompt it, or give it a grammar."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from benchmarks import data, output, quality
from benchmarks.data import Row
from benchmarks.options import ChatModel, Rows, Settings, Show, Split
from benchmarks.quality import Texts
from keystitch import Generator
from keystitch.files.recipes import load_recipe
from keystitch.inference.engines.repair.grammar import keyword_grammar
from keystitch.inference.revision.loop import RevisionLoop
from keystitch.inference.revision.verifier import Verifier
from keystitch.requests.request import Request

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_TOKENS = 128


class Run(NamedTuple):
    texts: Texts
    seconds: float
    usage: dict[str, int]


def vllm_alone(generator: Generator, requests: Sequence[Request], limit: int, *, with_grammar: bool = False) -> Run:
    """Make one greedy call for each row, with keystitch's prompt, on the generator's own instance of vLLM."""
    import vllm
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    engine = cast(Any, generator._engine)

    async def call(request: Request) -> Any:
        grammar = StructuredOutputsParams(grammar=keyword_grammar(request, "")) if with_grammar else None
        params = vllm.SamplingParams(
            temperature=0,
            max_tokens=limit,
            stop_token_ids=list(engine.format.end_tokens),
            structured_outputs=grammar,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = tokens_input(engine.format.prompt(request))
        return [one async for one in engine.core.engine.generate(prompt, params, f"alone-{id(request)}")][-1]

    engine.loop.wait_for(engine.core.engine.reset_prefix_cache())
    started = time.perf_counter()
    finals = [final for _, final in sorted(engine.loop.as_finished(call, requests, lambda under_way: True))]
    texts = [engine.format.decode(final.outputs[0].token_ids).strip() for final in finals]
    usage = {
        "calls": len(finals),
        "prompt_tokens": sum(len(final.prompt_token_ids) - final.num_cached_tokens for final in finals),
        "completion_tokens": sum(len(final.outputs[0].token_ids) for final in finals),
    }
    return Run(texts, time.perf_counter() - started, usage)


def with_keystitch(generator: Generator, rows: Sequence[Row]) -> Run:
    """Generate on either backend. vLLM starts with an empty cache, as it does alone."""
    if core := getattr(engine := cast(Any, generator._engine), "core", None):
        engine.loop.wait_for(core.engine.reset_prefix_cache())
    before, started = generator.usage, time.perf_counter()
    texts = [row["text"] for row in generator.generate(rows)]
    return Run(texts, time.perf_counter() - started, {name: generator.usage[name] - before[name] for name in before})


def figures(requests: Sequence[Request], run: Run) -> dict[str, output.Cell]:
    """Return a run's quality, and what it has cost for each row."""
    costs = {"calls": "calls", "completion_tokens": "tokens written", "prompt_tokens": "uncached tokens read"}
    measured = {name: measure.value() for name, measure in quality.measures(requests, run.texts).items()}
    return {**measured, **{costs[name]: count / len(requests) for name, count in run.usage.items()}}


def report(name: str, requests: Sequence[Request], runs: dict[str, Run], *, show: bool) -> None:
    if show:
        output.texts(requests, {system: run.texts for system, run in runs.items()})
    bleu = {system: quality.measures(requests, run.texts)["BLEU"] for system, run in runs.items()}
    table = {
        system: figures(requests, run) | {"BLEU less the prompt's": quality.estimate(bleu[system], bleu["prompt"])}
        for system, run in runs.items()
    }
    output.table(f"{name}, {len(requests)} rows", table)


def set_verification(generator: Generator, *, is_on: bool) -> None:
    """Turn the revision loop on or off. Another generator would have to start vLLM again."""
    writer = generator._writer
    writer.decoding = writer.decoding.changed({"verify": is_on})
    settings = writer.decoding.settings
    writer.loop = RevisionLoop(
        writer.engine,
        Verifier(settings.claim_checker, is_on=is_on, is_chat=True, engine=writer.engine),
        settings.revisions,
    )


def vllm_backend(
    model: ChatModel = SMALL_MODEL,
    split: Split = "even",
    rows: Rows = 100,
    settings: Settings = None,
    show: Show = False,
) -> None:
    """Compare the vLLM backend, without and with the revision loop, with the plain prompt."""
    limit, arguments = _MAX_TOKENS, load_recipe(None, settings or ()).vllm
    generator = Generator.load(model, backend="vllm", vllm=arguments, max_tokens=limit, **data.decode_changes(settings))
    for name in ("commongen-dev", "e2e-dev"):
        requests = data.parse(sample := data.sample(name, split, rows))
        runs = {"prompt": vllm_alone(generator, requests, limit)}
        for system, is_on in {"keystitch": False, "with the revision loop": True}.items():
            set_verification(generator, is_on=is_on)
            runs[system] = with_keystitch(generator, sample)
        report(name, requests, runs, show=show)
