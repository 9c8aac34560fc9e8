"""Running functions ahead of time, in order."""

from ndbatch.workers.threads import Call, Crew, Jobs, usable_cores

__all__ = ["Call", "Crew", "Jobs", "usable_cores"]
