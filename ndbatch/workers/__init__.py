"""Running functions ahead of time, in order. `processes` is imported only when it is needed."""

from ndbatch.workers.cores import usable_cores
from ndbatch.workers.pools import Died, Pool, Stuck, ThreadPool, Ticket
from ndbatch.workers.threads import Call, Crew, Jobs

__all__ = ["Call", "Crew", "Died", "Jobs", "Pool", "Stuck", "ThreadPool", "Ticket", "usable_cores"]
