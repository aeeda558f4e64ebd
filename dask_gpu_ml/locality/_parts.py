"""Parts: an ordered sequence of values, wherever they are and whether or not they exist yet."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.task_spec import Alias, DataNode, GraphNode, Task, TaskRef
from dask.typing import Key
from dask.utils import key_split
from distributed import Future

from ._settings import setting
from ._tasks import Place, PlacedTask, make_task, new_name, share


def _pack(*values: Any) -> tuple[Any, ...]:
    return values


@dataclass(frozen=True, eq=False, repr=False)
class Parts:
    """Each part is a keyless expression over lazy tasks, futures and values of this process.

    The expression is evaluated inside whichever task uses the part, so selecting, pairing and converting
    add no task, and keep a persisted input persisted.
    """

    nodes: tuple[GraphNode, ...]
    graph: Mapping[Key, GraphNode] = field(default_factory=dict)
    futures: Mapping[Key, Future] = field(default_factory=dict)
    values: Mapping[Key, Any] = field(default_factory=dict)
    reads_source: bool = False  # whether some task makes data out of nothing, as a file reader does

    @classmethod
    def of_values(cls, values: Iterable[Any]) -> "Parts":
        name = new_name("data")
        keyed: dict[Key, Any] = {f"{name}-{i}": value for i, value in enumerate(values)}
        return cls(tuple(map(Alias, keyed)), values=keyed)

    @classmethod
    def of_futures(cls, futures: Sequence[Future]) -> "Parts":
        return cls(tuple(Alias(future.key) for future in futures), futures={future.key: future for future in futures})

    @classmethod
    def of_calls(cls, name: str, calls: Iterable[Callable[[], Any]], workers: Sequence[str] = ()) -> "Parts":
        """One lazy task per call, each on its worker in ``workers``, if given."""
        name, device = new_name(name), setting("device")
        places = itertools.chain(map(Place, workers), itertools.repeat(None))
        graph: dict[Key, GraphNode] = {
            (name, i): make_task((name, i), device, call, place=next(places)) for i, call in enumerate(calls)
        }
        return cls(tuple(map(Alias, graph)), graph, reads_source=True)

    @classmethod
    def drawing_on(cls, nodes: Iterable[GraphNode], *sources: "Parts") -> "Parts":
        """New expressions over whatever ``sources`` can refer to."""

        def merged(attribute: str) -> dict[Key, Any]:
            return {key: value for source in sources for key, value in getattr(source, attribute).items()}

        reads_source = any(source.reads_source for source in sources)
        return cls(tuple(nodes), merged("graph"), merged("futures"), merged("values"), reads_source)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def persisted(self) -> bool:
        return bool(self.futures) and not self.graph and not self.values

    @property
    def in_memory(self) -> bool:
        return not self.futures and not self.reads_source

    @property
    def pins(self) -> dict[Key, str]:
        """The preferred worker of those tasks that have one."""
        return {
            key: task.place.worker for key, task in self.graph.items() if type(task) is PlacedTask and task.place.worker
        }

    def select(self, indices: Iterable[int]) -> "Parts":
        return dataclasses.replace(self, nodes=tuple(self.nodes[i] for i in indices)).culled()

    def view(self, function: Callable[..., Any], *per_part: Iterable[Any]) -> "Parts":
        """``function(part, *items)`` inside each task that uses the part. It must be deterministic."""
        nodes = tuple(Task(None, function, *arguments) for arguments in zip(self.nodes, *per_part, strict=True))
        return dataclasses.replace(self, nodes=nodes)

    def zip(self, *others: "Parts") -> "Parts":
        rows = zip(self.nodes, *(other.nodes for other in others), strict=True)
        return Parts.drawing_on((Task(None, _pack, *row) for row in rows), self, *others)

    def map(
        self, name: str, function: Callable[[Any], Any] | Future, device: str | None = None, *, stays: bool = False
    ) -> "Parts":
        """``function(part)`` as a lazy task of its own, run once however many tasks use it.

        With ``stays`` it runs only where the part lies: for a step that takes a little out of much.
        """
        name, device = new_name(name), device or setting("device")
        graph, futures = dict(self.graph), self.futures
        if isinstance(function, Future):
            shared, futures = TaskRef(function.key), {**futures, function.key: function}
        else:
            shared = share(function, graph)
        # Left to Dask, a large function would draw every part to the one worker that has it first.
        place = Place(firm=stays) if stays or isinstance(shared, TaskRef) else None
        keys = [(name, i) for i in range(len(self))]
        for key, node in zip(keys, self.nodes, strict=True):
            graph[key] = make_task(key, device, shared, node, place=place)
        return dataclasses.replace(self, nodes=tuple(map(Alias, keys)), graph=graph, futures=futures)

    def keyed(self, name: str, *, stays: bool = False) -> "Parts":
        """The same parts, each as the value of one key."""
        return self if all(isinstance(node, Alias) for node in self.nodes) else self.map(name, identity, stays=stays)

    @property
    def keys(self) -> list[Key]:
        """Of parts that are `keyed`."""
        return [key for node in self.nodes for key in node.dependencies]

    @property
    def label(self) -> str:
        """The name of the last step that does real work: a pinned one, if there is any."""
        needed = self.culled()
        names = (key_split(key).removesuffix("-combine") for key in needed.pins or needed.graph)
        return next((name for name in names if name not in ("collect", "part")), "compute")

    def needs(self, nodes: Sequence[GraphNode], seen: set[Key]) -> list[Key]:
        """The keys that ``nodes`` draw on and that are not yet ``seen``, depth first. They are added to it."""
        found, stack = [], [key for node in reversed(nodes) for key in node.dependencies]
        while stack:
            key = stack.pop()
            if key not in seen:
                seen.add(key)
                found.append(key)
                if key in self.graph:
                    stack.extend(self.graph[key].dependencies)
        return found

    def culled(self) -> "Parts":
        """Without the tasks, futures and values that no part needs."""
        needed = self.needs(self.nodes, set())

        def kept(mapping: Mapping[Key, Any]) -> dict[Key, Any]:
            return {key: mapping[key] for key in needed if key in mapping}

        return Parts(self.nodes, kept(self.graph), kept(self.futures), kept(self.values), self.reads_source)

    def as_dict(self) -> dict[Key, Any]:
        """A graph that needs nothing else."""
        return {**{key: DataNode(key, value) for key, value in self.values.items()}, **self.graph, **self.futures}

    def renamed(self, names: Mapping[Any, Any]) -> "Parts":
        """With the keys in ``names`` replaced wherever they are defined or used."""
        substitutions = dict(names)

        def rekey(mapping: Mapping[Key, Any]) -> dict[Key, Any]:
            return {names.get(key, key): value for key, value in mapping.items()}

        return dataclasses.replace(
            self,
            nodes=tuple(node.substitute(substitutions) for node in self.nodes),
            graph={key: task.substitute(substitutions, key=key) for key, task in rekey(self.graph).items()},
            values=rekey(self.values),
        )

    def shares_work_with(self, other: "Parts") -> bool:
        """Whether both descend from some one task, future or value."""
        mine = {*self.graph, *self.futures, *self.values}
        return not all(map(mine.isdisjoint, (other.graph, other.futures, other.values)))


def identity(value: Any) -> Any:
    return value
