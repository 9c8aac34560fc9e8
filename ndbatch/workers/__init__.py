"""Running functions ahead of time. `processes` is imported only when it is needed."""

from ndbatch.workers.threads import Call, Died, Stuck, ThreadPool

__all__ = ["Call", "Died", "Stuck", "ThreadPool"]
