"""What a model would read for a request. It needs the tokenizer, and not the weights."""

from keystitch.inference.methods.answering import answer
from keystitch.inference.methods.builder import LoadedModel
from keystitch.inference.methods.prompting import Prompter
from keystitch.models import networks
from keystitch.models.chat_layout import layout_of
from keystitch.models.decoding import GenerationConfig
from keystitch.models.vocabulary import Vocabulary
from keystitch.requests.request import Request


def show_prompt(decoding: GenerationConfig, request: Request) -> str:
    description = decoding.bundle.description
    if "chat" not in description:
        return Prompter(decoding).show(request)
    folder = networks.weights_folder(decoding.bundle)
    vocabulary = Vocabulary(networks.tokenizer_json(folder), description["tags"])
    layout = layout_of(networks.read_config(folder), vocabulary, description["chat"])
    model = LoadedModel(decoding.method, layout, decoding.settings, description["trained_with"])
    search = next(answer(model, request))[0]
    spellings = vocabulary.spellings | {token: name.encode() for name, token in vocabulary.added.items()}
    return b"".join(spellings.get(token, b"") for token in (*search.prompt, search.first_token)).decode(
        errors="replace"
    )
