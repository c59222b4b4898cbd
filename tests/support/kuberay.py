"""A stand-in for KubeRay 1.7's operator, the kubelet and a Service. It covers what Shoal's manifest uses."""

import contextlib
import copy
import random
import shlex
import subprocess
import threading
import time
import uuid

import requests
import yaml

from tests.support.users import Admin

RECONCILE_S = 2
_PROBE_DELAY_S, _PROBE_PERIOD_S = 10, 5
_PROBE = "wget --tries 1 -T 2 -q -O- http://localhost:{} | grep success"


class Pod:
    """One container that runs `ray start`. `group` is its entry in the RayCluster."""

    def __init__(self, cluster, group, number=None):
        self.group, self.ready, self.deleted = group, False, False
        self.machine = machine = cluster.operator.rack.switch_on(number)
        self._spec = spec = group["template"]["spec"]
        (self.container,) = spec["containers"]
        machine.write("/etc/hosts", "".join(f"{ip} {name}\n" for name, ip in cluster.operator.names.items()), "a")
        volumes = {volume["name"]: volume["secret"]["secretName"] for volume in spec.get("volumes", [])}
        for mount in self.container.get("volumeMounts", []):
            for key, value in cluster.operator.secrets[volumes[mount["name"]]].items():
                machine.write(f"{mount['mountPath']}/{key}", value)
        is_head = "groupName" not in group
        machine.environment |= cluster.environment(is_head)
        machine.environment |= {entry["name"]: cluster.operator.value(entry) for entry in self.container.get("env", [])}
        flags = {"num-cpus": self.container["resources"]["limits"]["cpu"], "dashboard-agent-listen-port": 52365}
        if labels := group.get("labels"):
            flags["labels"] = ",".join(map("=".join, labels.items()))
        if is_head:
            flags |= {"dashboard-host": "0.0.0.0", "redis-password": machine.environment["REDIS_PASSWORD"]}
        else:
            flags["address"] = f"{cluster.head.machine.address}:6379"
        words = shlex.join(f"--{name}={value}" for name, value in (flags | group["rayStartParams"]).items())
        self._ray = machine.start(f"exec ray start --block {'--head --no-monitor' * is_head} {words}")
        if not is_head:
            threading.Thread(target=self._probe, daemon=True).start()

    def port(self, name):
        return next((port["containerPort"] for port in self.container.get("ports", []) if port["name"] == name), None)

    def has_crashed(self):
        return not self.deleted and self._ray.poll() is not None

    def delete(self):
        """A terminating pod leaves the Service at once, gets SIGTERM, and is killed after its grace period."""
        self.deleted = True
        if self.machine.is_on:
            self.machine.terminate(self._ray)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ray.wait(self._spec.get("terminationGracePeriodSeconds", 30))
            self.machine.switch_off()

    def _probe(self):
        default = " && ".join(map(_PROBE.format, ["52365/api/local_raylet_healthz", f"{self.port('serve')}/-/healthz"]))
        own = self.container.get("readinessProbe")
        time.sleep(_PROBE_DELAY_S)
        while self.machine.is_on:
            due = time.monotonic() + _PROBE_PERIOD_S
            self.ready = self.machine.start(shlex.join(own["exec"]["command"]) if own else default).wait() == 0
            time.sleep(max(due - time.monotonic(), 0))


class RayCluster:
    def __init__(self, operator, config):
        self.operator, self.config, self.uid = operator, config, uuid.uuid4().hex
        self.head, self.workers, self.applied = Pod(self, config["headGroupSpec"]), [], None

    def environment(self, is_head):
        shared = {"RAY_AUTH_MODE": self.config["authOptions"]["mode"], "RAY_AUTH_TOKEN": self.uid}
        shared |= {"RAY_timeout_ms_task_wait_for_death_info": "0", "RAY_gcs_server_request_timeout_seconds": "5"}
        shared |= {"RAY_SERVE_KV_TIMEOUT_S": "5"}
        redis = self.config["gcsFaultToleranceOptions"]
        if not is_head:
            return shared | {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}
        password = self.operator.value(redis["redisPassword"])
        stored = {"RAY_REDIS_ADDRESS": redis["redisAddress"], "RAY_external_storage_namespace": self.uid}
        return shared | stored | {"REDIS_PASSWORD": password}

    def serve_api(self, method, body=None):
        """Returns None while the head does not answer."""
        url, token = f"http://{self.head.machine.address}:8265/api/serve/applications/", f"Bearer {self.uid}"
        with contextlib.suppress(requests.RequestException):
            if (answer := requests.request(method, url, json=body, headers={"Authorization": token}, timeout=20)).ok:
                return answer
        return None

    def application(self):
        return ((answer := self.serve_api("GET")) and answer.json()["applications"].get("shoal")) or {}

    def reconcile(self, serve_config):
        """Returns whether the application is RUNNING."""
        for pod in (self.head, *self.workers):
            if pod.has_crashed():
                pod.machine.switch_off()
        if not self.head.machine.is_on and self.operator.may_start_head:
            self.head = Pod(self, self.config["headGroupSpec"], self.head.machine.number)
        if not self.serve_api("GET"):  # A worker's init container waits for the head too.
            return False
        self.workers = [pod for pod in self.workers if pod.machine.is_on]
        for group in self.config["workerGroupSpecs"]:
            present = sum(pod.group is group and not pod.deleted for pod in self.workers)
            for _ in range(min(group["replicas"], self.operator.schedulable) - present):
                self.workers.append(Pod(self, group))
        if serve_config != self.applied and self.serve_api("PUT", yaml.safe_load(serve_config)):
            self.applied = serve_config
            return False
        return self.application().get("status") == "RUNNING"

    def delete(self):
        threads = [threading.Thread(target=pod.delete) for pod in (self.head, *self.workers)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)


class Operator:
    """Reconciles one RayService, whose `spec` a test may change at any time."""

    def __init__(self, rack, spec, secrets, names):
        self.rack, self.spec, self.secrets, self.names = rack, spec, secrets, names
        self.active = self.pending = None
        self.schedulable = 100
        """How many pods of each group find a node."""
        self.may_start_head = True
        self._deletions = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        for deletion in self._deletions:
            deletion.cancel()

    def value(self, entry):
        reference = entry.get("valueFrom", {}).get("secretKeyRef")
        return self.secrets[reference["name"]][reference["key"]] if reference else entry["value"]

    def endpoints(self):
        targets = [port["targetPort"] for port in self.spec["serveService"]["spec"]["ports"]]
        pods = self.active.workers if self.active else []
        return [pod for pod in pods if pod.ready and not pod.deleted and all(map(pod.port, targets))]

    def service(self, token=""):
        """Picks the pod for a new connection."""
        if not (pods := self.endpoints()):
            raise ConnectionRefusedError("the Service has no endpoint")
        return Admin(random.choice(pods).machine.address, token)

    def _run(self):
        while not self._stop.wait(RECONCILE_S):
            wanted = copy.deepcopy(self.spec)
            if not self.pending and (not self.active or self.active.config != wanted["rayClusterConfig"]):
                self.pending = RayCluster(self, wanted["rayClusterConfig"])
            if self.active:
                self.active.reconcile(self.active.applied if self.pending else wanted["serveConfigV2"])
            # The Service is switched as soon as the application runs, whatever the pods' probes say.
            if self.pending and self.pending.reconcile(wanted["serveConfigV2"]):
                if self.active:
                    self._deletions.append(
                        threading.Timer(wanted["rayClusterDeletionDelaySeconds"], self.active.delete)
                    )
                    self._deletions[-1].start()
                self.active, self.pending = self.pending, None
