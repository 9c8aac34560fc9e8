"""Whether a transform is quick enough that threads would only slow it down."""

from __future__ import annotations

# To hand a batch to a thread and take it back costs the loop about half of this.
_QUICK_SECONDS = 1e-4
# A transform leaves the loop's thread once it has run this far beyond the time of quick calls.
_MOST_EXCESS_SECONDS = 5e-3
_FIRST_TRIAL_CALLS = 16
# A stay on the loop's thread that ends sooner than this was a mistake.
_LONG_STAY_CALLS = 1000


class Pace:
    """A transform starts on the threads, and moves to the loop's thread while its calls are quick.

    Threads record calls without a lock, since a lost count changes no batch.
    """

    def __init__(self) -> None:
        self.quick = False
        self._trial_calls, self._calls, self._excess = _FIRST_TRIAL_CALLS, 0, 0.0

    def record(self, seconds: float) -> None:
        """Take note of how long one call took."""
        if not self.quick:
            # Counts and not times, since a quick call on a thread may wait long for the GIL.
            self._calls = max(0, self._calls + (1 if seconds < _QUICK_SECONDS else -1))
            if self._calls >= self._trial_calls:
                self.quick, self._calls, self._excess = True, 0, 0.0
            return
        self._calls += 1
        excess = self._excess + seconds - _QUICK_SECONDS
        self._excess = excess if excess > 0 else 0.0
        if excess > _MOST_EXCESS_SECONDS:
            # A transform that is slow now and then gets ever longer trials, and so stays on them.
            stayed = self._calls >= _LONG_STAY_CALLS
            self._trial_calls = _FIRST_TRIAL_CALLS if stayed else 4 * self._trial_calls
            self.quick, self._calls = False, 0
