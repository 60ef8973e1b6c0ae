"""What `mlflow.pyfunc.load_model` calls. Registered models name this module, so it may not move."""

import threading
from collections.abc import Mapping
from typing import Any

import keystitch


def _plain(value: Any) -> Any:
    """MLflow's server makes a NumPy array of every value."""
    if isinstance(value, Mapping):
        return {name: _plain(entry) for name, entry in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _requests(model_input: Any) -> Any:
    if not isinstance(model_input, Mapping):
        return model_input if isinstance(model_input, str) else map(_plain, _plain(model_input))
    columns = _plain(model_input)
    if getattr(model_input.get("keywords"), "ndim", 0) < 2:
        return [columns]
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]  # `instances`


class _Model:
    def __init__(self, path: str) -> None:
        self.generator = keystitch.Generator.load(path)
        self._generating = threading.Lock()  # the server answers on several threads

    def predict(self, model_input: Any) -> Any:
        """A data frame of requests gives a data frame of output rows; a list gives a list."""
        with self._generating:
            if not hasattr(model_input, "to_dict"):
                return self.generator.generate(_requests(model_input))
            cells = model_input.astype(object).where(model_input.notna(), None)
            frame = type(model_input)(self.generator.generate(cells.to_dict("records")), index=model_input.index)
        for name in frame.columns[frame.isna().any()]:  # the server would write NaN, which is not JSON
            frame[name] = frame[name].astype(object).where(frame[name].notna(), None)
        return frame


def _load_pyfunc(path: str) -> _Model:
    return _Model(path)
