"""The only code that places work: futures -> workers -> hosts -> exec node."""

from ._addresses import parse_host_port
from ._calls import DataLostError, awaitable, recovering
from ._collections import from_collections, to_array, to_frame, to_frame_lazily
from ._copying import Copying
from ._fetch import Fetcher
from ._inspect import locate, rebalance, run_on_hosts
from ._layout import Host, Layout, Worker
from ._parts import Parts
from ._reduce import Reduction, iterate, map_runs, reduce, stays_lazy
from ._settings import setting
from ._steps import Against, PerPart, Step
from ._submit import compute, current_client, persist
from ._tasks import granted

__all__ = [
    "Against",
    "Copying",
    "DataLostError",
    "Fetcher",
    "Host",
    "Layout",
    "Parts",
    "PerPart",
    "Reduction",
    "Step",
    "Worker",
    "awaitable",
    "compute",
    "current_client",
    "from_collections",
    "granted",
    "iterate",
    "locate",
    "map_runs",
    "parse_host_port",
    "persist",
    "rebalance",
    "recovering",
    "reduce",
    "run_on_hosts",
    "setting",
    "stays_lazy",
    "to_array",
    "to_frame",
    "to_frame_lazily",
]
