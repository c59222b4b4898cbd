import os
import uuid

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import shared_memory

from tests.support.clients import error_of

X = np.float32([[1, 2]])


@pytest.fixture
def region(client):
    key = f"/shoal-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region("r", key, 64)
    client.register_system_shared_memory("r", key, 32, offset=8)
    yield key, handle
    client.unregister_system_shared_memory()
    shared_memory.destroy_shared_memory_region(handle)


def call(client, name="r", offset=0, room=8):
    module = tritonclient.grpc if isinstance(client, tritonclient.grpc.InferenceServerClient) else tritonclient.http
    x, y = module.InferInput("x", [1, 2], "FP32"), module.InferRequestedOutput("y")
    x.set_shared_memory(name, 8, offset)
    y.set_shared_memory("r", room, 16)
    return client.infer("scale", [x], outputs=[y])


def test_tensors_come_from_and_go_to_a_region(server, client, region):
    key, handle = region
    shared_memory.set_shared_memory_region(handle, [X], offset=8)
    call(client)
    assert shared_memory.get_contents_as_numpy(handle, np.float32, [1, 2], offset=24).tolist() == [[2, 4]]
    assert server.http_client().get_system_shared_memory_status() == [
        {"name": "r", "key": key, "offset": 8, "byte_size": 32}
    ]
    assert server.grpc_client().get_system_shared_memory_status("r").regions["r"].byte_size == 32


def test_wrong_regions_ranges_and_keys(client, region):
    key, _ = region
    assert error_of(call, client, name="nope")[0] in ("404", "NOT_FOUND")
    assert error_of(call, client, offset=28)[0] in ("400", "INVALID_ARGUMENT")
    assert "at least 8 bytes" in error_of(call, client, room=4)[1]
    assert "already" in error_of(client.register_system_shared_memory, "r", key, 8)[1]
    assert "not the 65" in error_of(client.register_system_shared_memory, "big", key, 65)[1]
    assert "not a path" in error_of(client.register_system_shared_memory, "path", "/../../tmp/x", 1)[1]
    os.truncate(f"/dev/shm{key}", 0)
    assert "has 0 bytes" in error_of(call, client)[1]
