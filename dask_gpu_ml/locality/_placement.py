"""Groups persisted parts into runs, by worker or by host, and combines the runs' results."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from dask.task_spec import Alias, GraphNode, List, TaskRef
from dask.typing import Key
from distributed import Client

from ..device import HandleUnavailable
from ._layout import Host, Layout, Worker, survey
from ._leases import lease
from ._parts import Parts
from ._submit import submitted
from ._tasks import Exported, Place, Receipt, Run, make_task, new_name
from ._transfer import gather

logger = logging.getLogger("dask_gpu_ml.locality")

T = TypeVar("T")

FAN_IN = 8
_RUN_SHARE = 8  # a run's parts must be in memory together, so it takes this fraction of a worker's limit
_RUN_BYTES = 1 << 31
_HOST_SHARE = 0.6  # of the exec node's limit, against which mapped memory counts: Dask spills from there on
_SURVEY_SECONDS = 1

_Level = list[tuple[Key, str | None]]  # partial results, and the workers that make them


def worker_runs(parts: Parts, layout: Layout) -> list[Run]:
    return [
        Run(indices, tuple(parts.nodes[i] for i in indices), worker.address, host.exec_node)
        for host in layout
        for worker in host.workers
        for indices in _within_budget(worker)
    ]


def run_budget(worker: Worker) -> int:
    return min(worker.capacity.memory_limit // _RUN_SHARE or _RUN_BYTES, _RUN_BYTES)


def _within_budget(worker: Worker) -> Iterator[tuple[int, ...]]:
    budget = run_budget(worker)
    run: list[int] = []
    size = 0
    for part, nbytes in zip(worker.parts, worker.part_bytes, strict=True):
        if run and size + nbytes > budget:
            yield tuple(run)
            run, size = [], 0
        run.append(part)
        size += nbytes
    if run:
        yield tuple(run)


def whole_run(parts: Parts) -> Run:
    return Run(tuple(range(len(parts))), parts.nodes)


def _host_run(parts: Parts, host: Host, exported: dict[int, Exported]) -> Run:
    nodes = tuple(exported.get(i, parts.nodes[i]) for i in host.parts)
    threads = sum(worker.capacity.threads for worker in host.workers)
    return Run(host.parts, nodes, host.exec_node, host.exec_node, threads)


@dataclass
class Placement:
    """The runs of one eager call."""

    runs: list[Run]
    without_handles: list[Run] | None = None
    look_again: Callable[[], list[Run]] | None = None
    receipts: Parts = field(default_factory=lambda: Parts(()))  # which a graph over the runs must draw on
    _looked: float = field(default_factory=time.monotonic)

    def attempt(self, step: Callable[[list[Run]], T]) -> T:
        # A lost worker's parts come back on several others, and each later pass would bring them together.
        if self.look_again and time.monotonic() > self._looked + _SURVEY_SECONDS:
            self.runs, self._looked = self.look_again(), time.monotonic()
        try:
            return step(self.runs)
        except HandleUnavailable as error:
            if self.without_handles is None:
                raise
            logger.warning("Sending parts to the exec node as copies. %s", str(error))
        self.runs, self.without_handles = self.without_handles, None
        return step(self.runs)


def _new_token(run: Sequence[Any]) -> str:
    return new_name("receipt")


def _fits_exec_node(host: Host) -> bool:
    limit = next(worker.capacity.memory_limit for worker in host.workers if worker.address == host.exec_node)
    return not limit or sum(worker.nbytes for worker in host.workers) <= _HOST_SHARE * limit


@contextlib.contextmanager
def placed(
    parts: Parts, client: Client, placement: str, device: str, *, insist: bool = False, lasting: bool = False
) -> Iterator[Placement]:
    """Runs over persisted ``parts``. Under "host" they hold handles, which die with the block.

    A host's parts must then be in memory together. Where they cannot, workers run their own, unless we ``insist``.
    ``lasting`` is for results that stay on the cluster after the block.
    """
    layout = survey(parts, client)
    if placement == "host" and not insist and device != "cuda" and not all(map(_fits_exec_node, layout)):
        logger.warning("Running on each worker: a host's parts would not fit in its exec node's memory limit.")
        placement = "worker"
    if placement == "worker":
        yield Placement(worker_runs(parts, layout), look_again=lambda: worker_runs(parts, survey(parts, client)))
        return

    lent = [run for run in worker_runs(parts, layout) if run.worker != run.exec_node]
    tasks = Tasks("export", device)
    for run in lent:
        tasks.add(functools.partial(lease, tasks.next_key), run, worker=run.worker)
    receipts = [tasks.add(_new_token, run, worker=run.worker) for run in lent if lasting]
    with submitted(tasks.parts(list(tasks.graph), parts), client) as leases:
        # By way of the client: a copy of the key on the exec node would let Dask drop the original early.
        found, exported = gather(leases, client), {}
        for i, run in enumerate(lent):
            for position, part in enumerate(run.indices):
                receipt = Receipt(receipts[i], found[len(lent) + i], parts.nodes[part]) if lasting else None
                exported[part] = Exported(found[i], position, receipt)
        hosts = [host for host in layout if host.parts]
        yield Placement(
            [_host_run(parts, host, exported) for host in hosts],
            [_host_run(parts, host, {}) for host in hosts],
            receipts=Parts.of_futures(leases[len(lent) :]),
        )
        for future in leases:
            future.release()


@dataclass
class Tasks:
    """Collects the tasks of one graph under a name that reads well on the dashboard."""

    name: str
    device: str
    graph: dict[Key, GraphNode] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._names = {stage: new_name(self.name + stage) for stage in ("", "-combine")}

    @property
    def next_key(self) -> Key:
        return self._names[""], len(self.graph)

    def add(
        self,
        function: Callable[..., Any] | TaskRef,
        *arguments: GraphNode | Run,
        worker: str | None,
        stage: str = "",
    ) -> Key:
        key = self._names[stage], len(self.graph)
        place = Place(worker, fetching=any(isinstance(run, Run) and run.fetched for run in arguments))
        self.graph[key] = make_task(key, self.device, function, *arguments, place=place)
        return key

    def scan_and_combine(
        self,
        runs: Sequence[Run],
        scan: Callable[..., Any] | TaskRef,
        combine: Callable[[list[Any]], Any],
        finish: Callable[..., Any],
        *arguments: GraphNode,
        turn: int = 0,
    ) -> Key:
        """``finish(combined scan(run, *arguments), *arguments)``: by worker, then by host, then across hosts.

        The exec nodes take turns to finish, or on a lone host the workers, after its exec node. ``scan`` may be a
        reference only if there are no ``arguments``.
        """
        if len(runs) == 1 and not isinstance(scan, TaskRef):
            return self.add(functools.partial(_alone, scan, finish), runs[0], *arguments, worker=runs[0].worker)
        by_host: dict[str | None, list[Run]] = {}
        for run in (ordered := sorted(runs, key=lambda run: run.worker != run.exec_node)):
            by_host.setdefault(run.exec_node, []).append(run)
        hosts = _rotated(list(by_host.values()), turn) if len(by_host) > 1 else [_rotated(ordered, turn)]
        combine, levels = functools.partial(_combine, combine), []
        for host in hosts:
            by_worker: dict[str | None, _Level] = {}
            for run in host:
                function = functools.partial(_carrying, scan) if arguments and run is hosts[0][0] else scan
                key = self.add(function, run, *arguments, worker=run.worker)
                by_worker.setdefault(run.worker, []).append((key, run.worker))
            width = 1 if len(host) > FAN_IN and len(by_worker) > 1 else len(host)
            levels.append([item for own in by_worker.values() for item in self._narrow(own, combine, width)])
        level = levels[0] if len(levels) == 1 else [self._narrow(host, combine, 1)[0] for host in levels]
        level = self._narrow(level, combine, FAN_IN)
        last = functools.partial(_finish, combine, finish)
        return self.add(last, _listed(level), worker=level[0][1], stage="-combine")

    def _narrow(self, level: _Level, combine: Callable[[list[Any]], Any], width: int) -> _Level:
        """Each group is combined where its first result is, so no worker hears from all the others."""
        while len(level) > width:
            groups = (level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN))
            level = [
                (self.add(combine, _listed(group), worker=worker, stage="-combine") if rest else key, worker)
                for group in groups
                for (key, worker), *rest in [group]
            ]
        return level

    def parts(self, keys: Sequence[Key], *sources: Parts) -> Parts:
        return Parts.drawing_on(map(Alias, keys), *sources, Parts((), self.graph))


def _rotated(items: list[T], by: int) -> list[T]:
    return items[by % len(items) :] + items[: by % len(items)]


def _listed(level: _Level) -> GraphNode:
    return List(*(TaskRef(key) for key, _ in level))


class _Carried(NamedTuple):
    """The first result, which never leaves the worker that finishes, takes the arguments along.

    Dask may drop that worker's copy of them while the others scan, and it would have to fetch them again.
    """

    result: Any
    arguments: tuple[Any, ...]


def _carrying(scan: Any, run: Sequence[Any], *arguments: Any) -> _Carried:
    return _Carried(scan(run, *arguments), arguments)


def _combine(combine: Callable[[list[Any]], Any], results: list[Any]) -> Any:
    first, *rest = results
    return first._replace(result=combine([first.result, *rest])) if isinstance(first, _Carried) else combine(results)


def _alone(scan: Callable[..., Any], finish: Callable[..., Any], run: Sequence[Any], *arguments: Any) -> Any:
    return finish(scan(run, *arguments), *arguments)


def _finish(combine: Callable[[list[Any]], Any], finish: Callable[..., Any], results: list[Any]) -> Any:
    total = combine(results)
    return finish(total.result, *total.arguments) if isinstance(total, _Carried) else finish(total)
