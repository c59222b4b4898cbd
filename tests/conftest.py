import os

import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def nothing_leaves_this_machine():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["no_proxy"] = ",".join(
        filter(None, ["127.0.0.1", "localhost", "192.0.2.0/24", os.environ.get("no_proxy")])
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server or a cluster stay in one process."""
    for item in items:
        shares_its_folders = (item.path.parent / "conftest.py").exists()
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name if shares_its_folders else item.path.stem))
