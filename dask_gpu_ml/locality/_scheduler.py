"""Our plugin on Dask's scheduler, which keeps tasks with their data. Only this module uses the scheduler's state.

Dask's own pins do not serve. Optimisers drop them from lazy results, a strict one waits for ever for a worker
that is gone, and a loose one lets any idle worker steal the task, and with it a piece of an index. So a task
carries its wish itself, and the plugin turns that into a strict pin each time the task becomes ready.
"""

import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Client, SchedulerPlugin, Status
from tornado.ioloop import PeriodicCallback

from ._calls import call
from ._tasks import PlacedTask, hurry

_PATIENCE_SECONDS = 15  # for a paused worker that runs nothing: spilling ends a pause far sooner
_CHECK_SECONDS = 0.5

_attached: "weakref.WeakSet[Client]" = weakref.WeakSet()


def attach(client: Client) -> None:
    async def register() -> None:
        await client.register_plugin(Pins())

    if client not in _attached:
        call(client, register)
        _attached.add(client)


def _ours_to_place(task: Any) -> bool:
    by_user = task.resource_restrictions or "workers" in (task.annotations or ())
    return type(task.run_spec) is PlacedTask and not by_user


def _free_to_move(task: Any) -> bool:
    return _ours_to_place(task) or not (task.worker_restrictions or task.host_restrictions or task.actor)


class Pins(SchedulerPlugin):
    name = "gpu-ml-pins"
    idempotent = True

    def start(self, scheduler: Any) -> None:  # type: ignore[override]
        self._scheduler = scheduler
        self._stalled_since: dict[str, float] = {}
        scheduler.handlers.update(gpu_ml_survey=self._survey, gpu_ml_move=self._move)
        scheduler.periodic_callbacks[self.name] = check = PeriodicCallback(self._rescue, _CHECK_SECONDS * 1000)
        check.start()

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        # Plugins hear of a change before the scheduler acts on the tasks that it makes ready.
        if finish in ("waiting", "memory") and (changed := self._scheduler.tasks.get(key)):
            for task in (changed,) if finish == "waiting" else changed.waiters or ():
                if not task.waiting_on and _ours_to_place(task):
                    self._pin(task)
        elif finish == "processing" and _ours_to_place(task := self._scheduler.tasks[key]):
            worker = task.processing_on
            if len(worker.processing) <= worker.nthreads:  # one with a backlog is better served by batches
                hurry(self._scheduler.stream_comms[worker.address])

    def _pin(self, task: Any) -> None:
        place, held = task.run_spec.place, Counter[str]()
        for anchor in map(self._scheduler.tasks.__getitem__, task.run_spec.anchors):
            held.update({worker.address: anchor.get_nbytes() for worker in anchor.who_has or ()})
        if self._usable(place.worker) and (place.fetching or place.worker in held or not held):
            wanted = {place.worker}
        else:
            most = max(held.values(), default=0)
            wanted = {address for address, nbytes in held.items() if nbytes == most and self._usable(address)}
        task.worker_restrictions, task.loose_restrictions = wanted or None, not place.firm

    def _usable(self, address: str) -> bool:
        worker = self._scheduler.workers.get(address)
        if worker is None or worker.status != Status.paused:
            return worker is not None and worker.status == Status.running
        return address not in self._stalled_since or time.monotonic() < self._stalled_since[address] + _PATIENCE_SECONDS

    def _rescue(self) -> None:
        """Frees the tasks that wait for a worker that has gone, is retiring, or stays paused."""
        scheduler, now = self._scheduler, time.monotonic()
        stalled = [w for w in scheduler.workers.values() if w.status == Status.paused and not w.executing]
        self._stalled_since = {w.address: self._stalled_since.get(w.address, now) for w in stalled}
        if not scheduler.running:
            return
        stuck = [t for w in stalled if not self._usable(w.address) for t in w.processing if _free_to_move(t)]
        for task in filter(_ours_to_place, scheduler.unrunnable):
            if not any(map(self._usable, task.worker_restrictions or ())):
                stuck.append(task)
        if stuck:
            scheduler.transitions({task.key: "released" for task in stuck}, f"gpu-ml-rescue-{now}")

    def _survey(self, keys: Sequence[Key]) -> dict[str, Any]:
        tasks = [self._scheduler.tasks.get(key) for key in keys]
        return {
            "holders": [[worker.address for worker in task.who_has or ()] if task else [] for task in tasks],
            "nbytes": [task.get_nbytes() if task else 0 for task in tasks],
            "workers": {w.address: (w.nthreads, w.memory_limit or 0) for w in self._scheduler.workers.values()},
        }

    async def _move(self, arrivals: Mapping[str, Sequence[Key]]) -> None:
        """Leaves each key on its new worker alone. Where a copy fails, the old one stays."""
        scheduler = self._scheduler
        for address, keys in arrivals.items():
            # One by one: Dask's memory manager drops one of two copies, and may choose the new one.
            for key in keys:
                task = scheduler.tasks.get(key)
                if not (task and task.who_has and address in scheduler.workers):
                    continue
                await scheduler.gather_on_worker(address, {key: [worker.address for worker in task.who_has]})
                holders = {worker.address for worker in task.who_has or ()}
                for other in holders - {address} if address in holders else ():
                    scheduler.request_remove_replicas(other, [key], stimulus_id=f"gpu-ml-move-{time.monotonic()}")
