"""Lets a host's workers take turns at many blocks, each with a copy of its small index. No copy leaves the host."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dask.task_spec import Alias, GraphNode

from ._layout import Host, Layout
from ._parts import Parts, identity
from ._placement import Tasks, run_budget, worker_runs
from ._tasks import Run


class Copying(NamedTuple):
    """Says that the blocks are enough work to repay copying the index."""

    merge: Callable[[Sequence[Any]], Any]  # makes one part of a run
    from_workers: float  # how many a host must have to repay that as well


class Rota(NamedTuple):
    """A host's runs, and the workers that take turns at them; none if each run stays where it lies."""

    runs: list[Run]
    workers: tuple[str, ...] = ()
    merge: Callable[[Sequence[Any]], Any] | None = None

    def prepared(self, tasks: Tasks) -> "Rota":
        """Over parts that may be copied. Of two copies Dask drops either, so the index's own keys must not be."""
        if not self.workers:
            return self

        def made(function: Callable[[Any], Any], argument: Any, worker: str | None) -> GraphNode:
            return Alias(tasks.add(function, argument, worker=worker))

        runs = [replace(run, nodes=tuple(made(identity, node, run.worker) for node in run.nodes)) for run in self.runs]
        if self.merge:
            exec_node = runs[0].exec_node
            whole = Run((), tuple(node for run in runs for node in run.nodes), exec_node, exec_node)
            runs = [replace(whole, nodes=(made(self.merge, whole, exec_node),))]
        return Rota(runs, self.workers)

    def turn(self, block: int) -> list[Run]:
        if not self.workers:
            return self.runs
        takers = [
            self.workers[i % len(self.workers)] for i in range(block * len(self.runs), (block + 1) * len(self.runs))
        ]
        return [
            replace(run, worker=taker, exec_node=takers[0], fetched=True)
            for run, taker in zip(self.runs, takers, strict=True)
        ]


def _rota(index: Parts, host: Host, copying: Copying) -> Rota:
    runs = worker_runs(index, Layout((host,)))
    workers = tuple(worker.address for worker in sorted(host.workers, key=lambda worker: -worker.nbytes))
    if len(workers) == 1 or sum(worker.nbytes for worker in host.workers) > min(map(run_budget, host.workers)):
        return Rota(runs)
    if len(host.parts) > 1 and len(workers) >= copying.from_workers:
        return Rota(runs, workers, copying.merge)
    return Rota(runs, workers if len(workers) >= 2 * len(runs) else ())


def rotas(index: Parts, layout: Layout, copying: Copying | None) -> list[Rota]:
    if copying is None:
        return [Rota(worker_runs(index, layout))]
    return [_rota(index, host, copying) for host in layout if host.parts]
