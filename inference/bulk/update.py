"""Bringing an output up to date with its input, its rules and its reviews.

The old output stands until the new one is complete. The ledger is replaced first, and has everything that people did.
If the update is killed after that, the old output is only an old copy, in which the next update finds nothing new.
"""

import contextlib
import fnmatch
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from keystitch import storage
from keystitch.errors import UsageError
from keystitch.files import decisions, delta, lakes, outputs, summaries
from keystitch.files import ledger as ledgers
from keystitch.files.decisions import Reviewer
from keystitch.files.ledger import Ledger
from keystitch.files.requests import Columns
from keystitch.inference.bulk import adoption, duplicates, progress, repair, totals
from keystitch.inference.bulk.batches import Batches
from keystitch.inference.bulk.catalogue import Catalogue, Column
from keystitch.inference.bulk.export_catalogue import review_sheet
from keystitch.inference.bulk.planning import REASONS, Planner
from keystitch.inference.bulk.runner import Runner
from keystitch.inference.bulk.shards import WORK, Shards
from keystitch.models.decoding import GenerationConfig
from keystitch.runtime import console
from keystitch.storage import claims

#: In the job's folder: the edited files that the latest update has replaced.
BACKUP = "_before_update"


@dataclass(frozen=True)
class UpdateOptions:
    reviews: Sequence[str] = ()
    """Further files of decisions."""
    on_text: Callable[[str], None] | None = None
    """For a dry run, which writes nothing. It gets a line for each text that would be written."""


class _SavedMeanwhile(Exception):
    """Someone has saved the output while the update ran."""


@dataclass
class Update:
    catalogue: Catalogue
    out: str
    job: claims.JobIdentity
    decoding: GenerationConfig
    columns: Columns
    runner: Runner
    near_duplicates: duplicates.Policy
    options: UpdateOptions | None
    """Without these it is a job's first run, which has been allowed to replace whatever is there."""

    @property
    def _on_text(self) -> Callable[[str], None] | None:
        return self.options.on_text if self.options else None

    @property
    def folder(self) -> str:
        return self.runner.folder

    @property
    def _paths(self) -> list[str]:
        return [self.out, *[review_sheet(self.out)] * self.catalogue.header().has_fields]

    def files(self) -> dict[str, str]:
        """Return the digest of each file that the output has now."""
        if self.folder == self.out:
            names = fnmatch.filter(storage.children(self.folder), summaries.PARTS)
            return {path: storage.checksum(path) for path in (storage.join(self.folder, name) for name in names)}
        found = {path: digest for path in self._paths if (digest := outputs.digest(path))}
        return {lakes.newest_commit(path) if delta.is_table(path) else path: one for path, one in found.items()}

    def _earlier(self, summary: summaries.Summary | None, files: dict[str, str]) -> Ledger:
        """Return the ledger of the output as it stands, making one where it has none."""
        header, ledger = self.catalogue.header(), ledgers.read_ledger(self.folder)
        if ledger is not None and ledger.header.has_fields != header.has_fields:
            raise UsageError(f"{self.out}: was made with{'out' * header.has_fields} `fields`. --overwrite replaces it.")
        shards = Shards(self.folder, self.folder == self.out, pa.schema([]), claims.names(self.folder))
        if not summary and storage.exists(shards.plan_path) and not (ledger is not None and ledger.header.is_updated):
            repair.drop_damaged(shards)
            header.absorbed = [files[path] for path in map(shards.rows_path, shards.finished()) if path in files]
            return adoption.from_shards(shards, header, None)
        if ledger is not None:
            return ledger
        if not self.options:
            header.absorbed = list(files.values())
            return Ledger(header)
        if files and (header.has_fields or self.out.lower().endswith(".txt")):
            raise UsageError(f"{next(iter(files))}: exists, and no job has a record of it. --overwrite replaces it.")
        header.absorbed = list(files.values())
        return adoption.from_output(list(files), summary, self.columns, header, self.catalogue.contents)

    def _take_reviews(self, ledger: Ledger, files: dict[str, str], edited: dict[str, str]) -> Counter[str]:
        """The output itself is read last, so it has the last word."""
        reviewer = Reviewer(ledger, self.columns.encoding)
        further = {path: storage.file_digest(path) for path in (self.options.reviews if self.options else ())}
        for path, digest in (further | edited).items():
            if digest in ledger.header.absorbed:
                continue
            if path in further:
                reviewer.read(path)
            elif self.folder != self.out or repair.is_readable(path):
                self.catalogue.read_edits(path, reviewer)
            else:
                console.warn(f"{path} cannot be read, so it is made again from the ledger")
        if reviewer.counts:
            console.say(f"reviews: {decisions.summary_of(reviewer.counts)}")
        header = self.catalogue.header()
        header.added, header.absorbed, header.is_updated = ledger.header.added, [*(further | files).values()], True
        ledger.header = header
        return reviewer.counts

    def _fill(self, column: Column, ledger: Ledger, batches: Batches) -> Counter[str]:
        def on_text(row: str, reason: str) -> None:
            if self._on_text:
                self._on_text(f"{row}, {column.name}: {reason}")

        planner = Planner(column, ledger, batches, on_text, self.runner.settings.device)
        planner.plan(self.catalogue)
        console.say(f"{column.name}: {planner.describe()}")
        if self._on_text:
            return planner.counts
        fresh = np.zeros(len(ledger), bool)
        for index, result in batches.answers(column.decoding):
            text = (entry := ledger[index]).texts[column.name]
            text.replace(result if "text" in result else {"rejected_text": text.draft or None} | result)
            ledger[index], fresh[index] = entry, "text" in result
        duplicates.resolve(self.near_duplicates, self.catalogue, column, ledger, batches, fresh, planner.to_compare)
        return planner.counts

    def _commit(self, ledger: Ledger, files: dict[str, str], edited: dict[str, str]) -> dict[str, object]:
        def before_replacing() -> None:
            if self.files() != files:
                raise _SavedMeanwhile
            for path in () if delta.is_table(self.out) else edited:
                storage.copy(path, storage.join(self.folder, BACKUP, storage.name(path)))
            ledger.save(self.folder)

        return self.catalogue.write(ledger, before_replacing)

    def _try(self) -> summaries.Summary | None:
        summary, files = summaries.read_summary(self.out), self.files()
        written = summaries.digests(summary) if summary else set()
        edited = {path: digest for path, digest in files.items() if digest not in written}
        with (
            contextlib.closing(self._earlier(summary, files)) as ledger,
            contextlib.closing(Batches(self.runner)) as batches,
        ):
            counts = self._take_reviews(ledger, files, edited)
            counts["deleted"] = ledger.align(self.catalogue.identities, self.catalogue.contents)
            if counts["deleted"]:
                console.say(f"{counts['deleted']:,} rows are no longer in the input, and leave")
            self.catalogue.take_input(ledger)
            done = Counter(dict.fromkeys((*REASONS, "kept"), 0))
            for column in self.catalogue.columns:
                done.update(self._fill(column, ledger, batches))
            if self._on_text:
                return None
            update = {**done, **{name: counts[name] for name in ("deleted", "edited", "approved")}}
            described = {"rows": self.catalogue.rows, "update": update, **self._commit(ledger, files, edited)}
            names = [column.name for column in self.catalogue.columns]
            return totals.summary_of(
                self.job, self.decoding, ledger, names, batches.receipts, batches.unfinished_usage, described
            )

    def run(self) -> summaries.Summary | None:
        """Return the new summary, or None after a dry run. The caller holds the folder's lease."""
        while True:
            try:
                summary = self._try()
                break
            except _SavedMeanwhile:
                console.say(f"{self.out} was saved while the update ran, so it is read again")
        if summary:
            claims.record(self.folder, self.job)
            storage.write_json(storage.join(self.folder, summaries.SUMMARY), summary)
            claims.clear(self.folder, (WORK, progress.FILE))
            for path in dict.fromkeys((self.folder, *self._paths)):
                storage.sweep(path)
        return summary
