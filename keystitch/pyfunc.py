"""What `mlflow.pyfunc.load_model` calls. Registered models name this module, so it may not move."""

from collections.abc import Mapping
from typing import Any

import keystitch


class _Model:
    def __init__(self, path: str) -> None:
        self.generator = keystitch.Generator.load(path)

    def predict(self, model_input: Any) -> Any:
        """A data frame of requests gives a data frame of output rows; a list gives a list."""
        if hasattr(model_input, "to_dict"):
            cells = model_input.astype(object).where(model_input.notna(), None)
            return type(model_input)(self.generator.generate(cells.to_dict("records")), index=model_input.index)
        return self.generator.generate([model_input] if isinstance(model_input, Mapping) else model_input)


def _load_pyfunc(path: str) -> _Model:
    return _Model(path)
