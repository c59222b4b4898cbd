"""gRPC from implementations that share no code with grpcio."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import tritonclient.grpc

from benchmarks import peers
from benchmarks.servers import free_port
from shoal_protos import kserve_pb2 as pb
from tests.support.clients import infer
from tests.support.waiting import eventually

NODE_CLIENT = """
const grpc = require("@grpc/grpc-js");
const [address, compression] = process.argv.slice(1);
const requests = JSON.parse(require("fs").readFileSync(0)).map((text) => Buffer.from(text, "hex"));
const options = { "grpc.max_receive_message_length": -1, "grpc.default_compression_algorithm": Number(compression) };
const client = new grpc.Client(address, grpc.credentials.createInsecure(), options);
const same = (data) => data, service = "/inference.GRPCInferenceService/";
const unary = (request) => new Promise((done) => client.makeUnaryRequest(service + "ModelInfer", same, same, request,
  { deadline: Date.now() + 60000 },
  (error, reply) => done(error ? [error.code, error.details] : reply.toString("hex"))));
(async () => {
  const stream = client.makeBidiStreamRequest(service + "ModelStreamInfer", same, same), streamed = [];
  requests.forEach((request) => stream.write(request));
  stream.end();
  for await (const reply of stream) streamed.push(reply.toString("hex"));
  console.log(JSON.stringify([await Promise.all(requests.map(unary)), streamed]));
  client.close();
})();
"""
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/errors; events {{}}
http {{
    access_log off; client_max_body_size 0;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    upstream shoal {{ server {upstream}; keepalive 4; }}
    server {{ listen 127.0.0.1:{port} http2; location / {{ grpc_pass grpc://shoal; }} }}
}}
"""
INPUTS = [np.arange(size, dtype=np.float32)[None] for size in (1, 20_000, 700_000)]


def request_of(model, array):
    tensor = {"name": "x", "datatype": "FP32", "shape": array.shape}
    return pb.InferRequest(model_name=model, inputs=[tensor], raw_input_contents=[array.tobytes()])


@pytest.mark.skipif(not shutil.which("npm"), reason="grpc-js comes from npm")
@pytest.mark.parametrize("compression", [0, 1, 2], ids=["plain", "deflate", "gzip"])
def test_nodes_client_gets_answers_and_errors_on_calls_and_streams(server, compression):
    requests = [request_of("scale", array) for array in INPUTS] + [request_of("naïve 100%", INPUTS[0])]
    sent = json.dumps([request.SerializeToString().hex() for request in requests])
    command = ["node", "-e", NODE_CLIENT, server.grpc, str(compression)]
    output = subprocess.check_output(command, cwd=peers.grpc_js(), input=sent, text=True, timeout=100)
    (*answers, error), streamed = json.loads(output)
    *events, last = (pb.StreamResponse.FromString(bytes.fromhex(text)) for text in streamed)
    expected = [[(2 * array).tobytes()] for array in INPUTS]
    assert [pb.InferResponse.FromString(bytes.fromhex(text)).raw_output_contents for text in answers] == expected
    assert [event.infer_response.raw_output_contents for event in events] == expected
    assert error == [5, last.error_message] and "'naïve 100%'" in last.error_message


@pytest.mark.skipif(not shutil.which("apt-get"), reason="nginx comes from Debian")
def test_nginx_passes_calls_streams_and_errors_on(server, tmp_path):
    port, results = free_port(), []
    (config := tmp_path / "nginx.conf").write_text(NGINX.format(folder=tmp_path, upstream=server.grpc, port=port))
    command = [peers.from_debian("nginx") / "usr/sbin/nginx", "-c", config, "-e", tmp_path / "errors"]
    with subprocess.Popen(command) as nginx:
        try:
            eventually((tmp_path / "pid").exists)
            with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{port}") as client:
                for array in INPUTS * 3:
                    assert (infer(client, "scale", {"x": array}).as_numpy("y") == 2 * array).all()
                    with pytest.raises(tritonclient.grpc.InferenceServerException, match="'absent' is not found"):
                        infer(client, "absent", {"x": array})
                client.start_stream(lambda result, error: results.append(error or result.as_numpy("y").size))
                for array in INPUTS:
                    tensor = tritonclient.grpc.InferInput("x", array.shape, "FP32").set_data_from_numpy(array)
                    client.async_stream_infer("scale", [tensor])
                client.stop_stream()
        finally:
            nginx.terminate()
    assert results == [array.size for array in INPUTS] and "[error]" not in (tmp_path / "errors").read_text()
