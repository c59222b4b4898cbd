import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

v1 = tf.compat.v1


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


class LossyProxy(grpc.GenericRpcHandler):
    """Passes calls on, but loses the first reply to each RunCallable and RunStep."""

    def __init__(self, channel):
        self.channel, self.lost = channel, set()

    def service(self, details):
        def forward(request, context):
            reply = self.channel.unary_unary(details.method)(request)
            if "/Run" in details.method and request not in self.lost:
                self.lost.add(request)
                context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
            return reply

        return grpc.unary_unary_rpc_method_handler(forward)


def test_a_stock_session_trains_as_a_local_one_does_while_its_graph_grows(server):
    x, w = v1.placeholder(tf.float32, [None, 2]), v1.Variable([[1.0], [2.0]], use_resource=False)
    data = np.arange(6, dtype=np.float32).reshape(3, 2)
    with v1.Session(f"grpc://{server.grpc}") as remote, v1.Session() as local:

        def agree(fetches, feeds=None):
            np.testing.assert_equal(remote.run(fetches, feeds), local.run(fetches, feeds))

        agree(v1.global_variables_initializer())
        loss = tf.reduce_mean(tf.square(x @ w - 1))
        agree(loss, {x: data})
        train = v1.train.GradientDescentOptimizer(0.01).minimize(loss)
        for _ in range(3):
            agree(train, {x: data})
        with tf.control_dependencies([train]):
            after = tf.constant(1)
        agree(after, {x: data})
        words = v1.placeholder(tf.string)
        doubled = tf.function(lambda text: text + text)(words)
        looped = tf.while_loop(lambda n: n < 5, lambda n: n + 2, [after])
        agree([w, w, doubled, looped], {x: data, words: ["a", "é"]})
        agree(doubled, {words: "scalar"})
        with tf.device("/job:worker/task:0/cpu:0"):
            inner = tf.constant(2, name="out/inner")
        assert remote.run(inner) == 2
        outer = tf.identity(inner, name="out")
        assert (outer.name, remote.run(outer), remote.run(outer + 1)) == ("out:0", 2, 3)
        assert [device.device_type for device in remote.list_devices()] == ["CPU"]
        with pytest.raises(tf.errors.InvalidArgumentError, match="must feed a value"):
            remote.run(loss)

        # One step waits for another.
        line = tf.queue.FIFOQueue(1, tf.int32)
        take, put = line.dequeue(), line.enqueue(7)
        with ThreadPoolExecutor() as threads:
            taken = threads.submit(remote.run, take)
            remote.run(put)
            assert taken.result(60) == 7


def test_a_lost_reply_leaves_the_variable_incremented_once_and_the_client_with_its_value(channel):
    proxy = grpc.server(ThreadPoolExecutor(4), [lossy := LossyProxy(channel)])
    port = proxy.add_insecure_port("127.0.0.1:0")
    proxy.start()
    total, step = v1.Variable(100), v1.placeholder(tf.int32)
    added = total.assign_add(step, read_value=True)
    fetch = tf.identity(added).name
    with v1.Session(f"grpc://127.0.0.1:{port}") as session:
        session.run(total.initializer)
        add = session._make_callable_from_options(CallableOptions(feed=[step.name], fetch=[fetch]))
        assert [add(np.array(1, np.int32))[0] for _ in range(2)] == [101, 102]
        assert session.run(total) == 102
        del add
    proxy.stop(0)
    assert len(lossy.lost) == 4


@pytest.mark.long
def test_sessions_are_bounded_and_a_dead_one_answers_aborted(server):
    def actors():
        family = psutil.Process(server.process.pid).children(recursive=True)
        return {p.pid for p in family if p.status() != psutil.STATUS_ZOMBIE and "GraphActor" in " ".join(p.cmdline())}

    one, others = tf.constant(1), actors()
    sessions = [v1.Session(f"grpc://{server.grpc}") for _ in range(4)]
    assert sessions[0].run(one) == 1
    (first,) = actors() - others
    assert sessions[1].run(one) == 1
    with pytest.raises(tf.errors.ResourceExhaustedError, match="--max-graph-sessions"):
        sessions[2].run(one)
    os.kill(first, signal.SIGKILL)
    with pytest.raises(tf.errors.AbortedError):
        sessions[0].run(one)
    assert sessions[1].run(one) == sessions[3].run(one) == 1
    sessions[1].close()
    sessions[3].close()
