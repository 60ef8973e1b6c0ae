"""`torch.distributed.checkpoint` on our own storage: slices of tensors in safetensors files, with an index in JSON.

PyTorch plans which worker writes or reads which slice. Its own storage classes pickle their index or need one shared
disk, and know nothing of leases.
"""

import contextlib
import hashlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save as serialise
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from typing_extensions import TypedDict

from keystitch import storage

#: A file is built in memory, and a worker reads all of a file to take any slice from it.
_FILE_BYTES = 1 << 26


class Slice(TypedDict):
    file: str
    offsets: list[int]
    sizes: list[int]


class Entry(TypedDict):
    """A tensor in the index."""

    shape: list[int]
    slices: list[Slice]


Index = dict[str, Entry]
#: Opens a file of the index, as `safetensors.safe_open` does.
Open = Callable[[str], contextlib.AbstractContextManager[Any]]


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


class _PlansAsGiven:
    """The steps of PyTorch's interfaces in which these classes have nothing to do."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None: ...

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Writer(_PlansAsGiven, dcp.StorageWriter):
    def __init__(self, folder: str, prefix: str) -> None:
        self.folder, self.prefix = folder, prefix
        self.index: Index = {}
        self.checksums: dict[str, str] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        files: dict[str, list[Any]] = defaultdict(list)
        size = 0
        for item in plan.items:
            files[f"{self.prefix}-{size // _FILE_BYTES:04}.safetensors"].append(item)
            size += torch.as_tensor(planner.resolve_data(item)).nbytes
        results = []
        for name, items in files.items():
            tensors = {item.index.fqn: torch.as_tensor(planner.resolve_data(item)) for item in items}
            content = serialise({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()})
            storage.write_bytes(storage.join(self.folder, name), content)
            checksum = hashlib.sha256(content).hexdigest()
            for item in items:
                chunk = item.tensor_data.chunk
                place = Slice(file=name, offsets=list(chunk.offsets), sizes=list(chunk.sizes))
                results.append(WriteResult(item.index, tensors[item.index.fqn].nbytes, (place, checksum)))
        return _done(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        for key, tensor in metadata.state_dict_metadata.items():
            self.index[key] = Entry(shape=list(tensor.size), slices=[])
        for result in (result for of_worker in results for result in of_worker):
            place, checksum = result.storage_data
            self.checksums[place["file"]] = checksum
            self.index[result.index.fqn]["slices"].append(place)


class _Reader(_PlansAsGiven, dcp.StorageReader):
    def __init__(self, index: Index, open_file: Open) -> None:
        self.index, self.open_file = index, open_file

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def described(entry: Entry) -> dcp.TensorStorageMetadata:
            places = [(torch.Size(one["offsets"]), torch.Size(one["sizes"])) for one in entry["slices"]]
            chunks = [dcp.ChunkStorageMetadata(*place) for place in places]
            return dcp.TensorStorageMetadata(dcp.metadata.TensorProperties(), torch.Size(entry["shape"]), chunks)

        return dcp.Metadata({key: described(entry) for key, entry in self.index.items()})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        files = defaultdict(list)
        for item in plan.items:
            files[self.index[item.storage_index.fqn]["slices"][item.storage_index.index or 0]["file"]].append(item)
        for name, items in files.items():
            with self.open_file(name) as file:
                for item in items:
                    spans = zip(item.storage_offsets, item.lengths, strict=True)
                    part = tuple(slice(start, start + length) for start, length in spans)
                    target = planner.resolve_tensor(item).detach()
                    planner.commit_tensor(item, target.copy_(file.get_tensor(item.storage_index.fqn)[part]))
        return _done(None)


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """PyTorch wraps every worker's error in one that is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def save(tensors: dict[str, Any], folder: str, prefix: str) -> tuple[Index, dict[str, str]]:
    """Write this worker's slices to files named `prefix`. The leader gets the index, and all files' checksums."""
    writer = _Writer(folder, prefix)
    with _own_errors():
        dcp.save(tensors, storage_writer=writer)
    return writer.index, writer.checksums


def load(tensors: dict[str, Any], index: Index, open_file: Open) -> None:
    """Fill whole or sharded `tensors`. A worker opens only the files that overlap its slices, and needs no other."""
    with _own_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(dict(tensors), storage_reader=_Reader(index, open_file), no_dist=True)


def index_of(name: str, file: Any) -> Index:
    """Return the index of an open file of whole tensors."""
    shapes = {key: file.get_slice(key).get_shape() for key in file.offset_keys()}
    return {
        key: Entry(shape=shape, slices=[Slice(file=name, offsets=[0] * len(shape), sizes=shape)])
        for key, shape in shapes.items()
    }
