import os

import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def nothing_leaves_this_machine():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["no_proxy"] = ",".join(
        filter(None, ["127.0.0.1", "localhost", "192.0.2.0/24", os.environ.get("no_proxy")])
    )
