"""The shipped deployment files, run on machines that are namespaces. `make test-deploy` runs the long ones."""

import pytest

from tests.support import hosts


@pytest.fixture(autouse=True)
def namespaces():
    if not hosts.available():
        pytest.skip("needs root and iproute2")
