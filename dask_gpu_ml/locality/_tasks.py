"""What every task of ours looks like, and what it does around its function on the worker."""

import contextlib
import functools
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import dask.config
from dask.sizeof import sizeof
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.typing import Key
from distributed import Worker, get_worker, worker_client

from ..device import Handle, Resources, open_handle, using
from ._settings import setting

INLINE_BYTES = 1 << 16
RELAYED_BYTES = 1 << 22  # what the scheduler may pass on to the workers for one call, which saves a hop


def new_name(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex}"


def this_worker() -> Worker | None:
    try:
        return get_worker()
    except ValueError:
        return None


def hurry(stream: Any) -> None:
    """Ends the pause of 2 to 10 ms that one of Dask's streams makes between batches. Call it on the stream's loop.

    A round passes four such streams, each still pausing after the last round's releases.
    """
    if stream.next_deadline is not None:
        stream.next_deadline = None
        stream.waker.set()


class Exported(NamedTuple):
    """Stands for the part at ``position`` in the list behind ``handle``."""

    handle: Handle
    position: int
    receipt: "Receipt | None" = None


class Receipt(NamedTuple):
    """For a result that outlives its call, and that Dask may have to compute again once the handle is dead.

    The task ``key`` depends on the lent parts, so Dask remembers them, and gives a new token each time it runs.
    """

    key: Key
    token: str
    node: GraphNode  # the part itself


@dataclass(frozen=True)
class Run:
    """The parts that one task takes together, and where it should run."""

    indices: tuple[int, ...]
    nodes: tuple[GraphNode | Exported, ...]
    worker: str | None = None
    exec_node: str | None = None
    threads: int | None = None  # None: the worker's own
    fetched: bool = False  # whether the worker is to fetch the parts that it lacks, rather than leave the task

    @property
    def dependencies(self) -> frozenset[Key]:
        receipts = frozenset(node.receipt.key for node in self.nodes if isinstance(node, Exported) and node.receipt)
        return receipts.union(*(node.dependencies for node in self.nodes if isinstance(node, GraphNode)))


def _without_dead_handles(run: Run, values: Mapping[Key, Any]) -> tuple[Run, Mapping[Key, Any]]:
    receipts = {i: node.receipt for i, node in enumerate(run.nodes) if isinstance(node, Exported) and node.receipt}
    parts = {i: receipt.node for i, receipt in receipts.items() if values[receipt.key] != receipt.token}
    if not parts:
        return run, values
    keys = list({key for node in parts.values() for key in node.dependencies})
    with worker_client() as client:
        fetched = dict(zip(keys, client.get({}, keys), strict=True))
    return replace(run, nodes=tuple(parts.get(i, node) for i, node in enumerate(run.nodes))), {**values, **fetched}


def _clear_frames(kind: Any, error: Any, frames: Any) -> None:
    """Or an error would keep other workers' memory mapped until the collector next runs."""
    traceback.clear_frames(frames)


class _OpenRun(Sequence[Any]):
    """Evaluates a part each time it is asked for, so that converted copies do not pile up."""

    def __init__(self, run: Run, values: Mapping[Key, Any], stack: contextlib.ExitStack) -> None:
        run, self._values = _without_dead_handles(run, values)
        self._nodes = run.nodes
        handles = {node.handle for node in run.nodes if isinstance(node, Exported)}
        if handles:
            stack.push(_clear_frames)
        self._opened = {handle: stack.enter_context(open_handle(handle)) for handle in handles}
        stack.callback(self._opened.clear)  # a cleared frame still holds its closure
        self.gpus = [node.handle.gpu if isinstance(node, Exported) else "" for node in run.nodes]  # the lenders'

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        node = self._nodes[index]
        if isinstance(node, Exported):
            return self._opened[node.handle][node.position]
        return _evaluate(node, self._values)

    def __iter__(self) -> Iterator[Any]:
        # Sequence's own iterator would take an IndexError in a part's conversion for the end.
        return (self[i] for i in range(len(self)))


def open_here(run: Run, values: Mapping[Key, Any]) -> Sequence[Any]:
    """The parts of a run that holds no handles."""
    return _OpenRun(run, values, contextlib.ExitStack())


def _evaluate(node: GraphNode, values: Mapping[Key, Any]) -> Any:
    return node({key: values[key] for key in node.dependencies})


def granted(device: str, threads: int | None = None) -> Resources:
    """What a task may use here. A worker's own ``gpu-ml.device`` counts where the caller left it open."""
    worker = this_worker()
    if threads is None:
        threads = worker.state.nthreads if worker else dask.config.get("num_workers", None) or CPU_COUNT
    memory_limit = worker.memory_manager.memory_limit if worker else None
    return Resources(setting("device") if device == "auto" else device, threads, memory_limit or 0)


class Place(NamedTuple):
    """Where a task runs: where its first argument lies, and on ``worker`` if any of it lies there."""

    worker: str | None = None
    firm: bool = True  # if not, an idle worker may take it where Dask expects a gain
    fetching: bool = False  # if so, on ``worker`` wherever the argument lies


@dataclass(frozen=True, repr=False)
class _Call:
    """Hides the arguments from Dask, so that they are evaluated with the task's resources set."""

    device: str
    arguments: tuple[GraphNode | Run, ...]
    keys: tuple[Key, ...]  # those of the first argument come first
    place: Place | None

    def __call__(self, function: Callable[..., Any], *dependencies: Any) -> Any:
        values = dict(zip(self.keys, dependencies, strict=True))
        threads = next((run.threads for run in self.arguments if isinstance(run, Run)), None)
        with using(granted(self.device, threads)), contextlib.ExitStack() as stack:
            if self.place and self.place.worker and (worker := this_worker()):
                stack.callback(worker.loop.add_callback, hurry, worker.batched_stream)
            return function(
                *(
                    _OpenRun(argument, values, stack) if isinstance(argument, Run) else _evaluate(argument, values)
                    for argument in self.arguments
                )
            )

    def __dask_tokenize__(self) -> int:
        return id(self)


class PlacedTask(Task):
    """A task that the scheduler's plugin pins."""

    __slots__ = ()
    func: _Call

    @property
    def block_fusion(self) -> bool:
        return True  # inside a fused task the plugin would not see it

    @property
    def place(self) -> Place:
        return self.func.place or Place()

    @property
    def anchors(self) -> list[Key]:
        """The keys behind the first argument, by their present names."""
        count = sum(len(first.dependencies) for first in self.func.arguments[:1])
        return [argument.key for argument in self.args[1 : 1 + count] if isinstance(argument, TaskRef)]


def make_task(
    key: Key,
    device: str,
    function: Callable[..., Any] | TaskRef,
    *arguments: GraphNode | Run,
    place: Place | None = None,
) -> Task:
    """``function(*arguments)``, where a node gives one value and a run a sequence of parts."""
    keys = tuple(dict.fromkeys(key for argument in arguments for key in argument.dependencies))
    return (PlacedTask if place else Task)(key, _Call(device, arguments, keys, place), function, *map(TaskRef, keys))


class _Sized:
    """A callable that tells Dask how much it carries."""

    def __init__(self, function: Callable[..., Any], nbytes: int) -> None:
        self._function, self._nbytes = function, nbytes

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __sizeof__(self) -> int:
        return self._nbytes


def carried_bytes(function: Any) -> int:
    if isinstance(function, functools.partial):
        return sum(map(carried_bytes, (function.func, *function.args, *function.keywords.values())))
    return sizeof(function)


def share(function: Callable[..., Any] | TaskRef, graph: MutableMapping[Key, GraphNode]) -> Any:
    """Give a function that carries much data a key of its own, so that it reaches each worker once."""
    if isinstance(function, TaskRef) or (nbytes := carried_bytes(function)) <= INLINE_BYTES:
        return function
    key = new_name("model")
    graph[key] = DataNode(key, _Sized(function, nbytes))
    return TaskRef(key)
