import sys

import pytest


@pytest.fixture(autouse=True)
def models_leave_no_trace(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
