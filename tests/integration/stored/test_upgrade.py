"""The released code is stopped with conversations open, and today's is started on its journal."""

import os
import subprocess

import openai
import pytest

from tests.support import streaming
from tests.support.models import ROOT, write_model
from tests.support.serving import Served
from tests.support.stateful import sequences

RELEASE = "f199bab"
CHAT = """
    import shoal

    class Chat(shoal.Model):
        '''Answers a turn with every prompt of its conversation, one response for each.'''

        said = {}

        def infer(self, inputs):
            name, word = inputs["text_input"][0, 0].decode().split()
            self.said.setdefault(name, []).append(word)
            for earlier in self.said[name]:
                yield {"text_output": [[earlier]]}
"""


@pytest.fixture
def released(tmp_path):
    """The environment in which the `shoal` command runs the release's code."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    subprocess.run(["tar", "--extract", "--directory", tmp_path], input=archive.stdout, check=True)
    code = os.pathsep.join(str(tmp_path / folder) for folder in ("cluster", "deployments", "protos"))
    return os.environ | {"PYTHONPATH": code}


def turn(server, name, word, flag=""):
    headers = {"Shoal-Conversation": name + flag, "Idempotency-Key": word}
    with openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none") as client:
        chunks = client.completions.create(model="chat", prompt=f"{name} {word}", stream=True, extra_headers=headers)
        return "".join(chunk.choices[0].text for chunk in chunks)


def test_no_open_conversation_is_lost_in_an_upgrade(released, tmp_path):
    models, journal, names = tmp_path / "chats", f"--journal={tmp_path}/journal", ("first", "second")
    write_model(models, "chat", streaming.TEXT.partition("dynamic")[0] + sequences(""), CHAT)
    with Served(models, journal, env=released) as old:
        assert "stores" in old.status(), "this is not the release"
        for name in names:
            assert [turn(old, name, "a", "; start"), turn(old, name, "b")] == ["a", "ab"]
    with Served(models, journal) as new:
        for name in names:
            assert [turn(new, name, "b"), turn(new, name, "c", "; end")] == ["ab", "abc"]
