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
    """Keeps tests that share a server in one process, and starts the slowest first, so that both end together."""
    items.sort(key=lambda item: ("integration" not in item.path.parts, item.path.parent.name != "controller"))
    for item in items:
        has_shared_fixtures = (item.path.parent / "conftest.py").exists()
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name if has_shared_fixtures else item.path.stem))
