import pytest

from ndbatch.storage import transport


@pytest.fixture
def impatient(monkeypatch):
    """Shorten the pauses between tries, and the wait for a silent server."""
    monkeypatch.setattr(transport, "FIRST_PAUSE", 0.0005)
    monkeypatch.setattr(transport, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(transport, "_CLIENTS", {})
