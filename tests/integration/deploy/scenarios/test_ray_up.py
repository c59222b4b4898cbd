"""`ray up` with the on-premises file, over real sshd, from a laptop to a head and two workers."""

import itertools
import shutil
import site
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import yaml

from tests.support.clients import Traffic
from tests.support.machines import ENVIRONMENT, HOME, Rack
from tests.support.models import ROOT
from tests.support.users import Admin, Users
from tests.support.waiting import eventually

FILE = "configs/ray-up/on-premises.yaml"
SLOW_S = 900


def provision(machine, user, key, wheels):
    """Starts sshd. The machine has no way out, so its environment already has Shoal's dependencies, but not Shoal."""
    machine.write("/etc/passwd", f"{user}:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n", "a")
    machine.write(f"{HOME}/.bashrc", "")
    machine.write(f"{HOME}/.profile", f"export PATH={Path(sys.base_prefix, 'bin')}:$PATH\n")
    machine.run("python -m venv --without-pip shoal-env")
    (packages,) = (machine.home / "shoal-env").glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    for name, module in (
        ("ray", "ray.scripts.scripts"),
        ("serve", "ray.serve.scripts"),
        ("pip", "pip._internal.cli.main"),
    ):
        function = "cli" if name == "serve" else "main"
        script = f"#!{HOME}/shoal-env/bin/python\nimport sys\nfrom {module} import {function}\nsys.exit({function}())\n"
        machine.write(f"{HOME}/shoal-env/bin/{name}", script)
        (machine.home / "shoal-env/bin" / name).chmod(0o755)
    variables = ENVIRONMENT | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": wheels, "PIP_CONFIG_FILE": "/dev/null"}
    settings = [f"HostKey {key}", f"AuthorizedKeysFile {key}.pub", "StrictModes no", "PermitRootLogin yes"]
    machine.write(
        "/etc/sshd.conf", "\n".join([*settings, "SetEnv " + " ".join(f"{k}={v}" for k, v in variables.items())])
    )
    machine.run("mkdir /run/sshd && /usr/sbin/sshd -f /etc/sshd.conf -E /tmp/sshd.log")


def answers(machine):
    try:
        response = Admin(machine.address).ask("doubler", 1)
    except requests.ConnectionError:
        return None
    return response.json()["outputs"][0]["data"][0] if response.ok else None


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not (shutil.which("rsync") and Path("/usr/sbin/sshd").exists()), reason="needs sshd and rsync")
def test_up_then_up_with_a_changed_model_then_down(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", tmp_path, "hatchling"], check=True)
    with Rack(4) as rack:
        laptop, *servers = (rack.switch_on() for _ in range(4))
        checkout = laptop.home / "checkout"
        for name in ("protos", "cluster", "deployments", "configs"):
            shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, checkout)
        config = yaml.safe_load((checkout / FILE).read_text())
        config["provider"] |= {"head_ip": servers[0].address, "worker_ips": [m.address for m in servers[1:]]}
        (checkout / FILE).write_text(yaml.dump(config))
        with (checkout / "configs/models/doubler/config.pbtxt").open("a") as model:
            model.write("instance_group { count: 3 }")

        key, own = rack.folder / "key", config["auth"]["ssh_private_key"]
        laptop.run(f"ssh-keygen -q -N '' -t ed25519 -f {key} && install -Dm600 {key} {own}")
        wheels = shutil.copytree(tmp_path, rack.folder / "wheels")
        for machine in servers:
            provision(machine, config["auth"]["ssh_user"], key, wheels)

        laptop.run(f"ray get-auth-token --generate && cd checkout && ray up -y --disable-usage-stats {FILE}", SLOW_S)
        eventually(lambda: list(map(answers, servers)) == [2, 2, 2], SLOW_S, longest_pause=2)
        worker = Admin(servers[2].address)
        eventually(lambda: len({instance["node"] for instance in worker.instances("doubler")}) == 3, SLOW_S)
        with Users("the first ray up", lambda: worker):
            pass
        assert "doubler" in laptop.run(f"cd checkout && ray exec {FILE} 'shoal status'")

        source = checkout / "configs/models/doubler/1/model.py"
        source.write_text(source.read_text().replace("2 *", "3 *"))
        with Traffic(lambda _: time.sleep(0.1) or (answers(servers[2]), time.monotonic()), clients=1) as traffic:
            laptop.run(f"cd checkout && ray up -y --disable-usage-stats {FILE}", SLOW_S)
            eventually(lambda: list(map(answers, servers)) == [3, 3, 3], SLOW_S, longest_pause=2)
            traffic.flows()
        times = [at for _, (answer, at) in traffic.answers if answer]
        gap, failed = max(b - a for a, b in itertools.pairwise(times)), len(traffic.answers) - len(times)
        print(f"\na second ray up: {len(times)} answered, {failed} failed, longest gap {gap:.1f} s")

        laptop.run(f"cd checkout && ray down -y {FILE}", SLOW_S)
        eventually(lambda: list(map(answers, servers)) == [None] * 3, 300, longest_pause=2)
