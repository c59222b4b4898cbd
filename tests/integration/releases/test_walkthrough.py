import re
import shutil
import subprocess

from tests.support.clients import Traffic
from tests.support.models import ROOT
from tests.support.serving import SHOAL


def test_the_manuals_release_and_rollback_fail_no_request(server, tmp_path):
    shutil.copytree(ROOT / "configs/models/doubler", server.repository / "doubler")
    (tmp_path / "models").symlink_to(server.repository)
    server.load("doubler")
    prologue = f'set -e; shoal() {{ {SHOAL} "$@" --url={server.http}; }}\n'
    answers = []
    with Traffic(lambda _: server.y("doubler"), clients=2) as traffic:
        for script in re.findall(r"```bash\n(.*?)```", (ROOT / "docs/releases.md").read_text(), re.S):
            subprocess.run(["bash", "-c", prologue + script], cwd=tmp_path, check=True, timeout=120)
            answers.append(server.y("doubler"))
    assert answers == [3, 3, 2] and not traffic.errors
