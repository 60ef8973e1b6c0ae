"""From a configuration to its engine. This is the only place that asks which kind it is."""

from keystitch.inference.engines.base import Engine
from keystitch.models import backends
from keystitch.models.decoding import GenerationConfig
from keystitch.models.served import ServerConfig
from keystitch.requests.request import Request
from keystitch.text.relations import RelationIdentifier


def load_engine(
    decoding: GenerationConfig,
    device: str,
    batch_size: int | None,
    identifier: RelationIdentifier | None,
    *,
    one_text: bool,
) -> Engine:
    """Each engine is imported only when it is chosen, since torch and vLLM take seconds."""
    if isinstance(decoding, ServerConfig):
        from keystitch.inference.engines.server.engine import ServerEngine

        return ServerEngine(decoding)
    if backends.uses_vllm(decoding, device, one_text=one_text, has_identifier=identifier is not None):
        from keystitch.inference.engines.vllm.engine import VllmEngine

        return VllmEngine(decoding, batch_size)
    from keystitch.inference.engines.local import LocalEngine

    return LocalEngine(decoding, device, batch_size, identifier, one_text=one_text)


def show_prompt(decoding: GenerationConfig, request: Request) -> str:
    """Return what the model would read for a request. No weights are loaded, and no server is called."""
    if isinstance(decoding, ServerConfig):
        return "\n\n".join(f"[{role}]\n{content}" for role, content in decoding.conversation(request))
    from keystitch.inference.methods import preview

    return preview.show_prompt(decoding, request)
