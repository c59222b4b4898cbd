"""What the controller concludes from an instance that does not answer a ping."""

import asyncio
import concurrent.futures
from types import SimpleNamespace
from unittest import mock

import pytest

from shoal_cluster.controller import instance_manager


@pytest.mark.parametrize(("first_pid", "is_lost"), [(0, False), (7, True)])
def test_a_probe_from_before_an_instance_reported_its_process_does_not_count(monkeypatch, first_pid, is_lost):
    ping, handle, manager, probed = concurrent.futures.Future(), mock.Mock(), mock.Mock(), []
    actor = SimpleNamespace(handle=handle, is_starting=True, node_id="node", pid=first_pid)
    handle.ping.remote().future.return_value, manager._planner.state.live_settings.logs = ping, {}

    async def is_running(node_id, pid):
        if probed:
            ping.set_result(None)
            return True
        probed.append(pid)
        actor.pid = 7
        return False

    monkeypatch.setattr(instance_manager, "is_running", is_running)
    monkeypatch.setattr(instance_manager, "_UNRESPONSIVE_WHILE_STARTING_S", 0.01)
    asyncio.run(instance_manager.InstanceManager._ping(manager, actor))
    assert manager._note_silence.called is is_lost
