"""What the prepare job left out of a corpus, in words for the console and the report."""

from collections.abc import Sequence

from keystitch.errors import UsageError
from keystitch.files.dataset import Manifest

#: What to do about each reason for losing a text. Duplicates and texts outside the sample are not losses.
_REMEDIES = {
    "too_long": "Raise prepare.max_words, or for running text set prepare.unit=document.",
    "too_short": "Lower prepare.min_words to keep short texts. For Chinese or Japanese, set prepare.language.",
    "not_a_sentence": "For headlines or lower-cased text, set prepare.whole_sentences=false.",
    "keyword_not_found": "A text must contain its row's keywords. With prepare.keywords_column=null, YAKE picks them.",
    "no_keywords": "Check prepare.language, or give the corpus a keywords column.",
    "held_out": "The training files repeat the held-out ones.",
}
#: These are counted on the whole corpus, and the other reasons only on the sample that was taken from it.
_BEFORE_SAMPLING = ("unreadable", "too_short", "too_long", "not_a_sentence")


def _lost(manifest: Manifest) -> dict[str, int]:
    counts = sorted(manifest["dropped"].items(), key=lambda entry: -entry[1])
    return {reason: count for reason, count in counts if reason not in ("duplicate", "not_sampled")}


def lost_share(manifest: Manifest) -> float:
    lost = _lost(manifest)
    early = sum(lost.get(reason, 0) for reason in _BEFORE_SAMPLING)
    late = sum(lost.values()) - early
    return 1 - (1 - early / max(manifest["read"], 1)) * (1 - late / max(manifest["kept"] + late, 1))


def _describe(manifest: Manifest) -> str:
    lost = _lost(manifest)
    causes = ", ".join(f"{count:,} {reason}" for reason, count in lost.items())
    remedy = _REMEDIES.get(next(iter(lost)), "".join(manifest["problems"][:1]))
    rate = f", a rate of {lost_share(manifest):.0%}" if "not_sampled" in manifest["dropped"] else ""
    return f"{sum(lost.values()):,} of {manifest['read']:,} texts were left out ({causes}){rate}. {remedy}".strip()


def notes(manifest: Manifest) -> list[str]:
    """Return a sentence for each way in which training gets less text than the user gave or asked for."""
    wanted, trained = manifest["settings"]["prepare"].get("train"), manifest["splits"]["train"]["examples"]
    lines = [_describe(manifest)] if _lost(manifest) else []
    if unused := manifest["dropped"].get("not_sampled"):
        lines.append(f"{unused:,} texts are unused, beyond the sizes in prepare.train, test and validation.")
    elif isinstance(wanted, int) and trained < wanted:
        lines.append(f"prepare.train asks for {wanted:,} texts, but the corpus leaves only {trained:,} to train on.")
    if (held_out := manifest["kept"] - trained) > trained and not unused:
        lines.append(
            f"{held_out:,} of {manifest['kept']:,} texts are held out. "
            "To train on more, lower prepare.test and prepare.validation, or in retraining retrain.held_out_share."
        )
    return lines


def check(manifest: Manifest, inputs: Sequence[str], max_loss: float) -> None:
    """Stop the job if it would train on nothing, or has lost more of the corpus than the recipe allows."""
    if not manifest["splits"]["train"]["examples"]:
        raise UsageError(" ".join([f"{', '.join(inputs)}: no sentence is left to train on.", *notes(manifest)]))
    if (share := lost_share(manifest)) > max_loss + 1e-9:
        raise UsageError(
            f"{', '.join(inputs)}: {share:.0%} of the corpus cannot be used. {_describe(manifest)} "
            "To go on without those texts, set prepare.max_loss=1."
        )
