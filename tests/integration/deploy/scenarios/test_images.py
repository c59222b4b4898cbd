"""The Dockerfile's lines that copy and install, run in a clean environment. No image is built."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.models import ROOT

CHECKS = {
    "cpu": "assert 'CPUExecutionProvider' in onnxruntime.get_available_providers()",
    "gpu": "import torch; assert 'CUDAExecutionProvider' in onnxruntime.get_available_providers()",
}


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("target", CHECKS)
def test_an_image_has_shoal_and_its_frameworks(tmp_path, target):
    _, *parts = re.split(r"(?m)^FROM \S+ AS (\w+)$", (ROOT / "configs/kuberay/Dockerfile").read_text())
    stages = dict(zip(parts[::2], parts[1::2], strict=True))
    for sources in re.findall(r"(?m)^COPY (.*) \S+$", stages["base"]):
        for source in sources.split():
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, tmp_path / source)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    (install,) = re.findall(r"(?m)^RUN (.*)$", stages[target])
    imports = f"import adlfs, gcsfs, onnxruntime, s3fs, shoal.app; {CHECKS[target]}"
    environment = os.environ | {"PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    try:
        for command in (install, "pip check", f'python -c "{imports}"', "shoal check configs/models"):
            subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=environment)
    finally:
        shutil.rmtree(tmp_path / "env")
