import os
import signal

import pytest
from huggingface_hub import hf_hub_download

import shoal
from examples.generate import generate
from tests.support.models import ROOT
from tests.support.serving import Served
from tests.support.waiting import eventually

PROMPT = "The President of the United"


@pytest.mark.long
def test_the_text_is_the_same_whether_or_not_every_instance_is_killed_midway():
    hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    with Served(ROOT / "examples/models") as served, shoal.connect(served.grpc) as server:
        undisturbed = list(generate(server, PROMPT, 24))
        assert undisturbed[0] == " States"
        disturbed, victims = [], {instance["pid"] for instance in served.instances("distilgpt2")}
        for piece in generate(server, PROMPT, 24):
            disturbed.append(piece)
            if len(disturbed) == 12:
                for pid in victims:
                    os.kill(pid, signal.SIGKILL)
        assert disturbed == undisturbed
        eventually(lambda: not victims & {instance["pid"] for instance in served.instances("distilgpt2")})
