"""From a configuration to its engine. This is the only place that asks which kind it is."""

from keystitch.inference.engines.base import Engine
from keystitch.models.decoding import Decoding
from keystitch.models.served import ServedDecoding
from keystitch.text.relations import RelationIdentifier


def load_engine(
    decoding: Decoding, device: str, batch_size: int | None, identifier: RelationIdentifier | None, *, one_text: bool
) -> Engine:
    """Each engine is imported only when it is chosen, since torch and the server's client take seconds."""
    if isinstance(decoding, ServedDecoding):
        from keystitch.inference.remote.model import ServerEngine

        return ServerEngine(decoding)
    from keystitch.inference.engines.local import LocalEngine

    return LocalEngine(decoding, device, batch_size, identifier, one_text=one_text)
