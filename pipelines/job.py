"""The prepare job: a corpus becomes a data set, on any Beam runner."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from keystitch import storage
from keystitch.config.methods import pair_format_of, trained_as
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS
from keystitch.errors import UsageError
from keystitch.files import dataset, lakes, notices
from keystitch.files.dataset import Dataset
from keystitch.pipelines import corpus, keywords, losses, manifests, placement, runners
from keystitch.pipelines.splits import Ledger
from keystitch.pipelines.steps import WORK, ReadReceipt, Steps, Stripe, plan_stripes
from keystitch.pipelines.tasks import load_task
from keystitch.runtime import console, credentials, machine
from keystitch.storage import claims, threads

PARTS = "parts"
#: Other machines are asked whether they see this many of the corpus's files.
CHECKED_FILES = 20
#: Of the rules by which texts are cleaned and split. Work that was done under other rules is never mixed with ours.
_RULES_VERSION = 2
#: Losing more of a corpus than this is a warning, and losing less is a remark.
_NOTABLE_LOSS = 0.25
_REQUESTS = tuple(f"{split}.requests.jsonl" for split in dataset.HELD_OUT)
_OWNED = (dataset.MANIFEST, WORK, *dataset.SPLITS, *_REQUESTS)
_OWNED_FOR_RELATIONS = (*_OWNED, "dev", "dev.requests.jsonl", dataset.GRAPHS)


def _owned(out: str, task: str) -> tuple[str, ...]:
    tasks = {task, str((claims.recorded(out) or {}).get("task", task))}
    return _OWNED_FOR_RELATIONS if any(TASKS[name].has_relations for name in tasks) else _OWNED


@dataclass(frozen=True)
class Inputs:
    """A corpus's files, in an order that renaming one does not change."""

    digests: dict[str, str]
    splits: dict[str, str]

    @classmethod
    def of(cls, recipe: Recipe, out: str) -> "Inputs":
        if inside := storage.inside(map(storage.absolute, recipe.corpus), [out]):
            raise UsageError(f"{inside[0]}: lies in the output folder. Keep the two apart.")
        with notices.sent_to(console.warn):
            found, splits, digests = corpus.find_files(recipe.corpus), corpus.named_splits(recipe), {}
        own = set(storage.inside(found, [out]))  # a corpus folder may hold the output folder
        paths = [path for path in found if path not in own]
        for path, companions in load_task(recipe.task, recipe.prepare, recipe.method).files(paths).items():
            marks = [*map(storage.file_digest, [path, *companions]), *([splits[path]] if path in splits else [])]
            digests[path] = marks[0] if len(marks) == 1 else storage.fingerprint(marks)
        return cls(dict(sorted(digests.items(), key=lambda entry: entry[1])), splits)

    @property
    def fingerprint(self) -> str:
        return storage.fingerprint(list(self.digests.values()))


@dataclass(frozen=True)
class _DatasetJob:
    """One data set to be made."""

    steps: Steps
    stripes: list[Stripe]
    header: dataset.ManifestHeader
    damaged: Dataset | None = None
    """The finished data set that this job is to repair."""

    @property
    def is_done(self) -> bool:
        return not self.damaged and storage.exists(storage.join(self.steps.out, dataset.MANIFEST))

    def progress(self) -> tuple[float, int, int]:
        """The share that is done, and how many shards of how many."""
        done = len([name for name in storage.children(self.steps.work("receipts")) if name.endswith(".json")])
        if not storage.exists(self.steps.work("plan.json")):
            return 0.2 * done / len(self.stripes), 0, 0
        built, shards = done - len(self.stripes), len(self.steps.shards())
        return 0.2 + 0.8 * built / max(shards, 1), built, shards

    def finish(self, inputs: Sequence[str]) -> None:
        steps = self.steps
        try:
            if storage.exists(steps.work("error.json")):
                raise UsageError(storage.read_json(steps.work("error.json")))
            shards = steps.shards()
            if self.damaged:
                manifests.finish(steps, shards, self.damaged.manifest)
                return
            receipts = filter(None, (steps.receipt(stripe.name, ReadReceipt) for stripe in self.stripes))
            warnings = dict.fromkeys(warning for receipt in receipts for warning in receipt.get("warnings", ()))
            for warning in list(warnings)[: corpus.MAX_NAMED_PROBLEMS]:
                console.warn(warning)
            manifest: dataset.Manifest = {**self.header, **manifests.summarise(steps, self.stripes, shards)}
            if not steps.ledger:  # a series is judged as a whole
                losses.check(manifest, inputs, steps.settings.max_loss)
        except UsageError:  # the user must change something, and should not need --overwrite for that
            claims.clear(steps.out, (WORK,) if self.damaged else _owned(steps.out, steps.task_name))
            raise
        for problem in manifest["problems"][:3]:
            console.warn(f"{problem} ({manifest['dropped']['unreadable']} unreadable in all)")
        manifests.finish(steps, shards, manifest)


def data_settings(recipe: Recipe) -> dataset.DataSettings:
    if not TASKS[recipe.task].has_relations and keywords.has_stop_words(recipe.prepare.language):
        keywords.ranker(recipe.prepare.keywords.extractor, recipe.prepare.language, 1)
    if recipe.prepare.free_order_share and not pair_format_of(recipe.method).free_order:
        raise UsageError(f"prepare.free_order_share: {recipe.method} shows keywords in their order. Set it to 0.")
    return {
        "task": recipe.task,
        "method": trained_as(recipe.method),
        "seed": recipe.seed,
        "prepare": recipe.prepare.model_dump(mode="json", exclude={"max_loss"}),
    }


def _mending(job: _DatasetJob, data: Dataset, damage: Iterable[str]) -> _DatasetJob:
    """The corpus is read again, and of the training shards only the damaged ones are built."""
    storage.remove(job.steps.work())

    def names(paths: Iterable[str]) -> frozenset[str]:
        return frozenset(storage.name(path).removesuffix(".parquet") for path in paths)

    intact = names(shard["path"] for shard in data.manifest["shards"]["train"]) - names(damage)
    return replace(job, steps=replace(job.steps, intact=intact), damaged=data)


def _resumed(job: _DatasetJob, identity: claims.JobIdentity) -> _DatasetJob:
    """Decide how much of what the folder holds can stay."""
    out, is_part = job.steps.out, job.steps.ledger is not None
    is_current = (claims.recorded(out) or {}).get("rules") == _RULES_VERSION
    data = Dataset.open(out) if job.is_done else None
    if damage := data.damage() if data else {}:
        console.warn(f"{'; '.join(list(damage.values())[:3])}. What is damaged is made again.")
    if is_current and not damage:
        return job
    if is_current and data and not is_part:  # a part's shards depend on the corpus of the round that made it
        return _mending(job, data, damage)
    if data and not damage and not is_part:  # a model may have been trained on it
        console.warn(
            f"{out}: an earlier release made this data set, so its training split may repeat held-out texts. "
            "Use a new --out for scores that you can rely on."
        )
        return job
    claims.clear(out, _owned(out, job.steps.task_name))
    claims.record(out, identity)
    return job


def _identity(recipe: Recipe, inputs: Inputs) -> claims.JobIdentity:
    return {"stage": "prepare", "rules": _RULES_VERSION, "inputs": inputs.fingerprint, **data_settings(recipe)}


def finished(recipe: Recipe, out: str) -> Dataset | None:
    """Return the data set in `out`, if it is whole and `prepare` would not replace it."""
    if not storage.exists(storage.join(out, dataset.MANIFEST)):
        return None
    return None if claims.differences(out, _identity(recipe, Inputs.of(recipe, out))) else Dataset.open(out)


def _claim(recipe: Recipe, inputs: Inputs, out: str, *, overwrite: bool, ledger: Ledger | None = None) -> _DatasetJob:
    settings, paths, identity = data_settings(recipe), list(inputs.digests), _identity(recipe, inputs)
    claims.claim(out, identity, overwrite=overwrite, owned=_owned(out, recipe.task))
    sizes = list(map(lakes.data_bytes, paths))
    files = [dataset.CorpusFile(path=credentials.hidden(path), digest=inputs.digests[path]) for path in paths]
    header: dataset.ManifestHeader = {
        "format_version": dataset.FORMAT_VERSION,
        "fingerprint": storage.fingerprint([inputs.fingerprint, settings, _RULES_VERSION]),
        "inputs": {"fingerprint": inputs.fingerprint, "files": len(paths), "bytes": sum(sizes), "corpus": files},
        "settings": settings,
    }
    steps = Steps(out, recipe.prepare, recipe.task, recipe.method, recipe.seed, ledger)
    return _resumed(_DatasetJob(steps, plan_stripes(paths, sizes, inputs.splits), header), identity)


def _make(jobs: Sequence[_DatasetJob], recipe: Recipe, beam_options: Sequence[str]) -> None:
    if not (todo := [job for job in jobs if not job.is_done]):
        console.skipped("prepare")
        return
    for job in todo:
        storage.remove(job.steps.work("error.json"))

    def progress() -> tuple[float, str]:
        share, built, shards = map(sum, zip(*(job.progress() for job in todo), strict=True))
        return share / len(todo), f"{built} of {shards} shards" if shards else "reading"

    size = sum(job.header["inputs"]["bytes"] for job in todo)
    paths = [stripe.path for job in todo for stripe in job.stripes if not stripe.offset][:CHECKED_FILES]
    paths.append(storage.join(todo[0].steps.out, claims.FILE))
    with (
        console.progress("prepare") as advance,
        placement.placed([*recipe.beam_options, *beam_options], recipe.ray_address, size, paths) as arguments,
        threads.in_background(lambda: advance(*progress())),
        machine.no_children_left(),
    ):
        runners.run([(job.steps, job.stripes) for job in todo], arguments, paths)
    for job in sorted(todo, key=lambda job: storage.exists(job.steps.work("error.json"))):
        job.finish(recipe.corpus)


def _announce_losses(data: Dataset) -> Dataset:
    is_notable = losses.lost_share(data.manifest) > _NOTABLE_LOSS
    for index, note in enumerate(losses.notes(data.manifest)):
        (console.warn if is_notable and not index else console.say)(note)
    return data


def prepare(recipe: Recipe, out: str, *, beam_options: Sequence[str] = (), overwrite: bool = False) -> Dataset:
    """Write the data set of `recipe.corpus` to `out`, unless it is there already."""
    out = storage.absolute(out)
    inputs = Inputs.of(recipe, out)
    with claims.exclusively(out, console.say):
        if overwrite and claims.recorded(out) and claims.differences(out, _identity(recipe, inputs)):
            # The old data set stays if the job cannot start.
            placement.check([*recipe.beam_options, *beam_options], list(inputs.digests)[:CHECKED_FILES])
        _make([_claim(recipe, inputs, out, overwrite=overwrite)], recipe, beam_options)
        return _announce_losses(Dataset.open(out))


def prepare_by_file(
    recipe: Recipe, inputs: Inputs, out: str, ledger: Ledger, beam_options: Sequence[str] = ()
) -> tuple[Dataset, list[str]]:
    """A data set with a part for each file, so that only new and changed files cost anything. Also names those."""
    files = {digest: path for path, digest in inputs.digests.items()}
    jobs = {
        path: _claim(
            recipe,
            Inputs({path: digest}, inputs.splits),
            storage.join(out, PARTS, digest),
            overwrite=True,
            ledger=ledger,
        )
        for digest, path in files.items()
    }
    fresh = [path for path, job in jobs.items() if not job.is_done]
    storage.remove(storage.join(out, dataset.MANIFEST))
    _make(list(jobs.values()), recipe, beam_options)
    for name in set(storage.children(storage.join(out, PARTS))) - set(files):
        storage.remove(storage.join(out, PARTS, name, dataset.MANIFEST))
        storage.remove(storage.join(out, PARTS, name))
    data = manifests.union(out, [Dataset.open(job.steps.out) for job in jobs.values()])
    losses.check(data.manifest, recipe.corpus, recipe.prepare.max_loss)
    return _announce_losses(data), fresh
