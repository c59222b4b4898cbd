"""Runs `serve deploy` with the configs that Shoal ships."""

import requests
import yaml

from benchmarks.servers import free_port
from tests.support.clients import Router
from tests.support.models import ROOT
from tests.support.waiting import eventually

ACTORS = "print(json.dumps([a for a in ray.util.list_named_actors(True) if a['namespace'].startswith('shoal')]))"


class Deployed(Router):
    """A config of configs/, moved to free loopback ports and this checkout's models."""

    def __init__(self, cluster, text):
        self.cluster, self.config = cluster, yaml.safe_load(text)
        self.args = self.config["applications"][0]["args"]
        self.args["model_repository"] = str(ROOT / "configs/models")
        for name in self.args.keys() & {"token_file", "admin_token_file"}:
            self.args[name] = str(cluster.folder / name)
        for protocol in ("http", "grpc", "metrics"):
            assert self.args[f"{protocol}_address"] == "0.0.0.0"
            self.args |= {f"{protocol}_address": "127.0.0.1", f"{protocol}_port": free_port()}
        super().__init__(*(f"127.0.0.1:{self.args[f'{protocol}_port']}" for protocol in ("http", "grpc")))

    def deploy(self):
        path = self.cluster.folder / "serve.yaml"
        path.write_text(yaml.dump(self.config))
        self.cluster.run("serve", "deploy", path, f"--address={self.cluster.dashboard}")

    def call_api(self, method, body=None):
        """Calls Serve's REST API, as KubeRay does."""
        token = {"Authorization": f"Bearer {self.cluster.environment['RAY_AUTH_TOKEN']}"}
        url = f"{self.cluster.dashboard}/api/serve/applications/"
        answer = requests.request(method, url, json=body, headers=token, timeout=60)
        answer.raise_for_status()
        return answer

    def application(self):
        return self.call_api("GET").json()["applications"].get("shoal", {})

    def reaches(self, status):
        return eventually(lambda: (now := self.application()).get("status") == status and now, 120)

    def delete(self):
        self.config["applications"] = []
        self.deploy()
        eventually(lambda: self.cluster.drive(ACTORS) == [], 120)
