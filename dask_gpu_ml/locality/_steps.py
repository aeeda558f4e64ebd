"""Steps that give one result per input part: lazily under "worker" placement, persisted under "host"."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dask.task_spec import Alias
from distributed import Client

from ._calls import recovering
from ._copying import Copying, Rota, rotas
from ._gpus import each_on_its_gpu, on_their_gpus
from ._layout import survey
from ._parts import Parts
from ._placement import FAN_IN, Tasks, placed, whole_run, worker_runs
from ._reduce import stays_lazy
from ._settings import setting
from ._submit import compute, current_client, persist, sent_ahead
from ._tasks import Run, share


class Step(Protocol):
    @property
    def name(self) -> str: ...

    def eagerly(self, parts: Parts) -> Parts | None:
        """The results, computed now as under "host" placement, or None where the step stays lazy."""

    def plan(self, parts: Parts) -> Callable[[Parts], Parts]:
        """A picklable function that adds the lazy step to ``parts``, or to the same data cut otherwise."""


@dataclass(frozen=True)
class PerPart:
    """``function(part)``."""

    name: str
    function: Callable[[Any], Any]

    def plan(self, parts: Parts) -> Callable[[Parts], Parts]:
        # In-memory parts may yet be worked on in this process. No parts at all stand for a frame's.
        client = None if len(parts) and parts.in_memory else current_client(parts)
        function = sent_ahead(self.function, client) if client else self.function
        return operator.methodcaller("map", self.name, function, setting("device"))

    @recovering
    def eagerly(self, parts: Parts) -> Parts | None:
        client = current_client(parts)
        if client is None or setting("placement") != "host" or stays_lazy(parts) or parts.in_memory:
            return None
        held = persist(parts)

        def run_all(runs: list[Run]) -> Parts:
            tasks = Tasks(self.name, setting("device"))
            function = share(functools.partial(each_on_its_gpu, self.function), tasks.graph)
            results = {}
            for run in runs:
                key = tasks.add(function, run, worker=run.worker)
                for position, part in enumerate(run.indices):
                    results[part] = tasks.add(operator.itemgetter(position), Alias(key), worker=run.worker)
            return persist(tasks.parts([results[part] for part in range(len(held))], held, placement.receipts))

        with placed(held, client, "host", setting("device"), lasting=True) as placement:
            return placement.attempt(run_all)


@dataclass(frozen=True)
class Against:
    """Meets each part with all of ``index``: ``finish(combine([scan(run, part), ...]), part)``.

    ``small_scan`` is for one part in memory whose results are tiny: it leaves them on the host. A few such
    are combined in this process, which saves a round through the scheduler.
    """

    name: str
    index: Parts
    scan: Callable[[Sequence[Any], Any], Any]
    combine: Callable[[list[Any]], Any]
    finish: Callable[[Any, Any], Any]
    copying: Copying | None = None
    small_scan: Callable[[Sequence[Any], Any], Any] | None = None

    def plan(self, parts: Parts) -> Callable[[Parts], Parts]:
        client = current_client(self.index) if self.index.futures else None
        if client is None:
            return functools.partial(self._meet, [Rota([whole_run(self.index)])], setting("device"))
        copying = self.copying if len(parts) > 1 and setting("placement") == "worker" else None
        hosts = rotas(self.index, survey(self.index, client, recent=True), copying)
        return functools.partial(self._meet, hosts, setting("device"))

    def eagerly(self, parts: Parts) -> Parts | None:
        client = current_client(self.index) if self.index.futures else None
        if client is None:
            return None
        if setting("placement") == "worker":
            return self._finished_here(parts, client)
        device = setting("device")
        with placed(self.index, client, "host", device, lasting=True) as placement:
            return placement.attempt(lambda runs: persist(self._meet([Rota(runs)], device, parts, placement.receipts)))

    def _finished_here(self, parts: Parts, client: Client) -> Parts | None:
        if self.small_scan is None or len(parts) != 1:
            return None
        runs = worker_runs(self.index, survey(self.index, client, recent=True))
        if not 1 < len(runs) <= FAN_IN:
            return None
        tasks = Tasks(self.name, setting("device"))
        keys = [tasks.add(self.small_scan, run, *parts.nodes, worker=run.worker) for run in runs]
        found = self.combine(compute(tasks.parts(keys, parts, self.index)))
        return Parts.of_values([self.finish(found, *compute(parts))])

    def _meet(self, hosts: list[Rota], device: str, parts: Parts, *more: Parts) -> Parts:
        tasks = Tasks(self.name, device)
        hosts = [host.prepared(Tasks("copy-index", device, tasks.graph)) for host in hosts]
        steps = functools.partial(on_their_gpus, self.scan, self.combine), self.combine, self.finish
        keys = [
            tasks.scan_and_combine([run for host in hosts for run in host.turn(i)], *steps, node, turn=i)
            for i, node in enumerate(parts.nodes)
        ]
        return tasks.parts(keys, parts, self.index, *more)
