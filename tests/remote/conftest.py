import os
import weakref

import pytest

from ndbatch.storage import transport


@pytest.fixture
def impatient(monkeypatch):
    """Shorten the pauses between tries, and the wait for a silent server."""
    monkeypatch.setattr(transport, "FIRST_PAUSE", 0.0005)
    monkeypatch.setattr(transport, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(transport, "_CLIENTS", weakref.WeakValueDictionary())


@pytest.fixture
def no_aws(monkeypatch, tmp_path):
    """Keep S3's client from this machine's own settings, and from asking any host for keys."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
