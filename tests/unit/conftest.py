import sys

import pytest

from shoal_cluster.backends.triton_python import parents


@pytest.fixture(autouse=True)
def models_leave_no_trace(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    yield
    parents.iterating.clear()
