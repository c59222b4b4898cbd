"""Serves real models, and runs clients.py against them with the pytest of the frameworks' environment."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.serving import Served

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)

pytest, *arguments = sys.argv[1:]
with Served(None, *(f"--model={model}" for model in MODELS)) as server:
    # LiteLLM would fetch its table of prices when it is imported.
    environment = os.environ | {"SHOAL_URL": f"http://{server.http}", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    command = [pytest, "--noconftest", Path(__file__).with_name("clients.py"), *arguments]
    status = subprocess.call(command, env=environment)
sys.exit(status)
