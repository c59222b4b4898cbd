import subprocess
import sys

import pytest

from tests.support.models import ROOT


def run(script, folder):
    command = [sys.executable, ROOT / "examples" / script]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.long
def test_text_goes_through_a_tokenizer_and_a_padded_minilm(tmp_path):
    rows = [line.split() for line in run("text_embeddings.py", tmp_path).splitlines() if "in a batch of" in line]
    same, similar, *unrelated = (float(row[0]) for row in rows)
    assert same == 1 and similar > 0.4 and max(unrelated) < 0.2
    assert max(int(row[5]) for row in rows) > 1


@pytest.mark.long
def test_a_ragged_onnx_model_scatters_one_shared_batch(tmp_path):
    assert run("ragged_onnx.py", tmp_path).splitlines()[-3:] == [
        "[[1.0, 4.0, 9.0]] 3 batch of 3",
        "[[16.0]] 1 batch of 3",
        "[[25.0, 36.0]] 2 batch of 3",
    ]


@pytest.mark.long
def test_twenty_thousand_texts_are_scored_through_a_kill(tmp_path):
    output = run("score_parquet.py", tmp_path)
    assert "Killed process" in output and "Each of 20000 rows came out once, and 1 had an error" in output
