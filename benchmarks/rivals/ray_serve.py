"""One model behind plain Ray Serve and `@serve.batch`, with Shoal's codec and backend, so only serving differs."""

import argparse
import os
import signal
from pathlib import Path

from shoal.client.embedded import EmbeddedRay
from shoal_cluster.core.settings import Settings


def deploy(folder: Path, port: int) -> None:
    from ray import serve
    from starlette.responses import Response

    from shoal.protocols.kserve import http_codec
    from shoal.router import _keep_serve_on_loopback
    from shoal_cluster.backends.base import ModelContext
    from shoal_cluster.backends.execution import Execution
    from shoal_cluster.backends.loading import load_backend
    from shoal_cluster.repository.revision import read_model
    from shoal_protos.model_config_pb2 import InstanceGroup

    (revision,) = read_model(folder.name, [str(folder)], Settings(), gpu_count=0)
    config = revision.parsed_config()
    on_gpu = config.instance_group[0].kind == InstanceGroup.KIND_GPU

    @serve.deployment(
        max_ongoing_requests=1024,
        ray_actor_options={"num_gpus": int(on_gpu)},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    class Model:
        """A Serve deployment that batches requests with `@serve.batch` and runs them on Shoal's backend."""

        def __init__(self) -> None:
            _keep_serve_on_loopback()
            context = ModelContext(directory=folder / "1", kind="GPU" if on_gpu else "CPU", threads=os.cpu_count())
            self.backend, self.spec = load_backend(revision, context, Settings())

        @serve.batch(max_batch_size=config.max_batch_size, batch_wait_timeout_s=0)
        async def run(self, requests: list) -> list:
            return list(self.backend.run(requests, Execution()))

        async def __call__(self, http) -> Response:
            if http.method == "GET":
                return Response()
            length = http.headers.get("inference-header-content-length")
            request, options = http_codec.decode(self.spec, await http.body(), length and length.encode(), _NoRegions())
            (head, *raw), _ = http_codec.encode(await self.run(request), options)
            return Response(b"".join([head, *raw]), headers={"inference-header-content-length": str(len(head))})

    # With direct ingress the replica listens itself, and the proxy is not on the path.
    direct = os.environ["RAY_SERVE_THROUGHPUT_OPTIMIZED"] == "1"
    serve.start(http_options={"host": "127.0.0.1", "port": port + direct})
    serve.run(Model.bind())


class _NoRegions:
    """Stands in for the shared-memory regions that the codec asks about. No input is in one."""

    def read(self, name: str, parameters: object) -> None:
        return None


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--http-port", type=int)
    parser.add_argument("--model-repository", type=Path)
    options = parser.parse_known_args()[0]
    os.environ["RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT"] = str(options.http_port)
    os.environ["RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT"] = str(options.http_port + 1)
    with EmbeddedRay(Settings(allow_http=False, allow_grpc=False, allow_metrics=False)) as ray:
        ray.connect()
        deploy(next(options.model_repository.iterdir()), options.http_port)
        signal.pause()


if __name__ == "__main__":
    main()
