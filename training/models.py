"""The model that training starts from, and the bundle that it ends as."""

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from keystitch import __version__, storage
from keystitch.config.methods import pair_format_of
from keystitch.config.recipe import Recipe
from keystitch.config.tasks import TASKS, tag_names
from keystitch.config.train import ModelSettings, TrainSettings
from keystitch.files import dataset
from keystitch.files.dataset import Dataset
from keystitch.models import bundle, deferred, loading, networks
from keystitch.models.chat_layout import ChatLayout, layout_of, read_frame
from keystitch.models.networks import Layout
from keystitch.models.vocabulary import Vocabulary
from keystitch.text.pairs import END, EOS, FREE, INSTRUCTION, SLOTS, SOURCE
from keystitch.training import loop, packing, sharding
from keystitch.training.batches import PairReader
from keystitch.training.loop import TrainSpec
from keystitch.training.objective import Objective
from keystitch.training.process_group import ProcessGroup

#: Row groups that the BPE is learnt from, or that are searched for a tag.
#: Shards are in random order, so the first are a fair sample.
_TOKENIZER_GROUPS = 250
_PAD, _EOS = "<pad>", "</s>"
_SCRATCH_POSITIONS = 1024
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.jinja")


@dataclass
class TrainableGenerator:
    model: Any
    layout: Layout
    tokenizer_json: str
    base: bundle.BaseModelName | None = None
    """The hub model under an adapter. Any other base might move or change, so it is merged with its adapter."""
    tagger: torch.nn.Module | None = None
    template_files: Sequence[Path] = ()
    """Saved with a chat model's full weights, for other tools."""
    reader: type[PairReader] = PairReader

    def train_spec(self, data: Dataset, label_smoothing: float) -> TrainSpec:
        return self._spec(Objective(self.model, self.layout.vocabulary.tags, label_smoothing, self.tagger), data)

    def sharded_spec(self, data: Dataset, settings: TrainSettings, process_group: ProcessGroup) -> TrainSpec:
        objective = self.train_spec(data, settings.label_smoothing).objective
        sharding.shard(objective, loop.mixed_type(settings, process_group.device), process_group)
        return self._spec(objective, data, is_sharded=True)  # sharding has replaced the weights

    def _spec(self, objective: torch.nn.Module, data: Dataset, *, is_sharded: bool = False) -> TrainSpec:
        named = [*self.model.named_parameters(), *(self.tagger.named_parameters("tagger") if self.tagger else ())]
        weights = {name: weight for name, weight in named if weight.requires_grad}
        return TrainSpec(objective, weights, self.reader(data, self.layout), is_sharded=is_sharded)


def train_tokenizer(data: Dataset, size: int) -> str:
    """Train a joint byte-level BPE, so that any keyword can be spelt."""

    def texts() -> Iterator[str]:
        for group in data.row_groups("train")[:_TOKENIZER_GROUPS]:
            yield from (
                "".join(piece.text for piece in pair.source + pair.target) for pair in dataset.read_pairs(group)
            )

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_PAD, _EOS], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts(), trainer)
    return str(tokenizer.to_str())


def _assign_tags(tokenizer_json: str, names: list[str], known: dict[str, int]) -> dict[str, int]:
    """Give each tag a token: one of T5's sentinels, which it learnt to fill in, or else an id past the rest."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    sentinels = (tokenizer.token_to_id(f"<extra_id_{index}>") for index in range(2 * len(SLOTS)))
    spare = itertools.chain(filter(None, sentinels), itertools.count(max(tokenizer.get_vocab().values()) + 1))
    unused = (token for token in spare if token not in known.values())
    return known | {name: next(unused) for name in names if name not in known}


def _editor(settings: ModelSettings, names: list[str], tokenizer_json: str) -> TrainableGenerator:
    from keystitch.models.editor import Editor, EditorConfig

    eos = Tokenizer.from_str(tokenizer_json).get_vocab()[_EOS]
    tags = _assign_tags(tokenizer_json, names, {EOS.kind: eos})
    config = EditorConfig(
        **settings.editor.model_dump(),
        vocab_size=max(tags.values()) + 1,
        dropout=settings.dropout,
        table_token_id=tags[SOURCE.kind],
        eos_token_id=eos,
        decoder_start_token_id=eos,
    )
    return TrainableGenerator(Editor(config), Layout.of(config, Vocabulary(tokenizer_json, tags)), tokenizer_json)


def _from_scratch(settings: ModelSettings, names: list[str], tokenizer_json: str) -> TrainableGenerator:
    """Marian is Transformers' name for the original Transformer: sinusoidal positions, and norms after each block."""
    tokenizer, size = Tokenizer.from_str(tokenizer_json), settings.scratch
    pad, eos = (tokenizer.get_vocab()[name] for name in (_PAD, _EOS))
    tags = _assign_tags(tokenizer_json, names, {EOS.kind: eos})
    stack = {"layers": size.layers, "attention_heads": size.heads, "ffn_dim": size.feed_forward_width}
    config = transformers.MarianConfig(
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()},
        vocab_size=max(tags.values()) + 1,
        decoder_vocab_size=max(tags.values()) + 1,
        d_model=size.width,
        activation_function="relu",
        dropout=settings.dropout,
        init_std=size.width**-0.5,
        scale_embedding=True,
        share_encoder_decoder_embeddings=False,
        max_position_embeddings=_SCRATCH_POSITIONS,
        pad_token_id=pad,
        eos_token_id=eos,
        forced_eos_token_id=None,
        decoder_start_token_id=eos,
    )
    return TrainableGenerator(
        transformers.MarianMTModel(config), Layout.of(config, Vocabulary(tokenizer_json, tags)), tokenizer_json
    )


@torch.no_grad()
def _start_new_rows(model: Any, rows: list[int], ordinary: int) -> None:
    """Start new tags near the mean token, so that each neither swamps the softmax nor looks like another."""
    for table in dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]):
        known = table[:ordinary]
        table[rows] = known.mean(0) + 0.5 * known.std(0) * torch.randn(len(rows), table.shape[1])


def _chat_frame(start: bundle.Bundle, tokenizer_json: str) -> tuple[bundle.ChatFrame, int] | None:
    """Return the chat frame and its end token, or None. A model that was trained on tags goes on with them."""
    if not start.description:
        return read_frame(start.folder, Vocabulary(tokenizer_json, {}))
    frame = start.description.get("chat")
    return (frame, start.description["tags"][EOS.kind]) if frame else None


def _from_pretrained(
    start: bundle.Bundle, settings: ModelSettings, names: list[str], *, in_words: bool, defer: bool
) -> TrainableGenerator:
    folder = networks.weights_folder(start)
    tokenizer_json = networks.tokenizer_json(folder)
    config = networks.read_config(folder)
    chat = _chat_frame(start, tokenizer_json) if in_words and not config.is_encoder_decoder else None
    frame, end = chat or (None, None)
    known = start.description.get("tags") or {EOS.kind: networks.end_token(config) if end is None else end}
    tags = _assign_tags(tokenizer_json, [END.kind] if frame else names, known)
    files = [folder / name for name in _TEMPLATE_FILES if frame and (folder / name).exists()]
    adapter = start.part("adapter")
    rank = json.loads((adapter / "adapter_config.json").read_text())["r"] if adapter else None
    continues_adapter = rank is not None and tags == known and settings.lora_rank in (None, rank)
    model = networks.load_generator(start, dropout=settings.dropout, keep_adapter=continues_adapter, defer=defer)
    layout = layout_of(model.config, Vocabulary(tokenizer_json, tags), frame)
    if continues_adapter:
        return TrainableGenerator(model, layout, tokenizer_json, start.description["base"])

    ordinary = Tokenizer.from_str(tokenizer_json).get_vocab_size()
    if model.get_output_embeddings() is None:  # the editor has all its tags, and takes no adapter
        return TrainableGenerator(model, layout, tokenizer_json)
    networks.make_room(model, tags)
    _start_new_rows(model, [token for name, token in tags.items() if name not in known and token >= ordinary], ordinary)
    model.requires_grad_(True)
    for module in model.modules():
        if "Sinusoidal" in type(module).__name__:  # fixed by design, and not always saved
            module.requires_grad_(False)
    if not (rank := settings.lora_rank or rank):
        return TrainableGenerator(model, layout, tokenizer_json, template_files=files)
    import peft

    new_rows = sorted(token for token in tags.values() if token >= ordinary) or None
    rows: Any = new_rows
    if new_rows and model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        rows = {name: new_rows for name, module in model.named_modules() if module in tables}
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", trainable_token_indices=rows)
    on_hub = not start.description and folder.parent.name == "snapshots" and start.reference != str(folder)
    base = bundle.BaseModelName(name=start.reference, revision=folder.name) if on_hub else None
    return TrainableGenerator(peft.get_peft_model(model, lora), layout, tokenizer_json, base, template_files=files)


def build_generator(recipe: Recipe, method: str, tokenizer_json: str | None) -> TrainableGenerator:
    """Build the model that training starts from. For sharded training, its layers' weights are deferred."""
    torch.manual_seed(recipe.seed)
    settings, names = recipe.model, tag_names(method, recipe.task)
    start = loading.resolve(settings.pretrained) if settings.pretrained else None
    if start:
        in_words = settings.chat_template and pair_format_of(method).in_words
        generator = _from_pretrained(start, settings, names, in_words=in_words, defer=recipe.train.is_sharded)
    else:
        assert tokenizer_json
        build = _editor if settings.architecture == "editor" else _from_scratch
        with deferred.initialising() if recipe.train.is_sharded else contextlib.nullcontext():
            generator = build(settings, names, tokenizer_json)
    if recipe.train.activation_checkpointing:
        sharding.layers_of(generator.model, "train.activation_checkpointing")
        generator.model.activation_checkpointing_enable()
    if recipe.train.pack:
        packing.check_packable(generator.model.config, recipe.train)
        generator.reader = packing.PackingReader
    if TASKS[recipe.task].has_tagger and generator.layout.encoder_decoder:
        generator.tagger = networks.new_tagger(generator.model, start)
    return generator


def _merged(generator: TrainableGenerator) -> Any:
    return deferred.merge_adapter(generator.model) if hasattr(generator.model, "peft_config") else generator.model


def lend_slices(generator: TrainableGenerator) -> None:
    """Take a sharded worker's part in the leader's `export`."""
    if not generator.base:  # an adapter has been gathered already
        sharding.save_by_layer(_merged(generator), None)


def _save_generator(generator: TrainableGenerator, folder: Path) -> str:
    """Save the weights, and name the part that they are."""
    transformers.logging.disable_progress_bar()
    if generator.base:
        config = generator.model.peft_config["default"]
        config.base_model_name_or_path, config.target_modules = generator.base["name"], sorted(config.target_modules)
        generator.model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        (folder / "adapter" / "README.md").unlink(missing_ok=True)  # an unfilled template
        return "adapter"
    model = _merged(generator)
    if sharding.is_sharded(model):
        sharding.save_by_layer(model, folder / "generator")
    else:
        model.save_pretrained(folder / "generator")
    (folder / "generator" / "tokenizer.json").write_text(generator.tokenizer_json, encoding="utf-8")
    for file in generator.template_files:
        shutil.copyfile(file, folder / "generator" / file.name)
    return "generator"


def _trained_with(layout: Layout, data: Dataset) -> bundle.TrainedWith:
    prepared = data.manifest["settings"]["prepare"]
    shown: bundle.TrainedWith = {
        "length_hints": prepared["length_hint_share"] > 0,
        "free_order": prepared["free_order_share"] > 0,
        "source": data.manifest["with_source"] > 0,
    }
    if isinstance(layout, ChatLayout):  # it reads both, whether or not the corpus had them
        shown |= {"instruction": True, "source": True}
    if INSTRUCTION in TASKS[data.task].extra_tags:  # such rows state their own order
        groups = data.row_groups("train")[:_TOKENIZER_GROUPS]
        tags = {
            piece for group in groups for pair in dataset.read_pairs(group) for piece in pair.source if not piece.text
        }
        shown["free_order"] = FREE in tags
        shown.setdefault("instruction", INSTRUCTION in tags)
    return shown


def export(generator: TrainableGenerator, recipe: Recipe, data: Dataset, result: Any, out: str) -> None:
    """Write the bundle; `keystitch.json` goes last."""
    prepared = data.manifest["settings"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        weights = _save_generator(generator, folder)
        parts = {weights: weights, "token_counts": "token_counts.safetensors"}
        save_file({"counts": PairReader(data, generator.layout).token_counts()}, folder / parts["token_counts"])
        if generator.tagger:
            parts["tagger"] = "tagger.safetensors"
            save_file(generator.tagger.cpu().state_dict(), folder / parts["tagger"])
        description: bundle.ModelDescription = {
            "format_version": bundle.FORMAT_VERSION,
            "keystitch_version": __version__,
            "method": recipe.method,
            "task": prepared["task"],
            "data_fingerprint": data.manifest["fingerprint"],
            "parts": parts,
            "tags": generator.layout.vocabulary.tags,
            "trained_with": _trained_with(generator.layout, data),
            "decode": recipe.decode_changes(recipe.method),
            "training": result,
            "checksums": bundle.checksums(scratch, parts.values()),
        }
        if generator.base:
            description["base"] = generator.base
        content = bundle.content_fingerprint([folder / part for part in parts.values()])
        decisive: list[Any] = [content, description["tags"], description["trained_with"]]
        if isinstance(generator.layout, ChatLayout):
            description |= {"format_version": bundle.CHAT_FORMAT_VERSION, "chat": generator.layout.chat}
            decisive.append(generator.layout.chat)
        description["fingerprint"] = storage.fingerprint(decisive)
        for part in parts.values():
            storage.copy(str(folder / part), storage.join(out, part))
    storage.write_json(storage.join(out, bundle.FILE), description)
