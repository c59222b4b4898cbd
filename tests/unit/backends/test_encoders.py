"""Tiny encoders, through the real backend, against Sentence Transformers."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules

from shoal.cli.main import main
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.request import Failure
from shoal_cluster.core.tensors import DTYPES
from tests.support.models import option
from tests.support.specs import request_of, revisions_of, runner_of
from tests.support.tiny_models import write_decoder, write_encoder

LONG = "a b c " * 20
RERANKER = {"head": "BertForSequenceClassification", "num_labels": 1}


def opened(folder, config=""):
    (folder / "config.pbtxt").write_text('backend: "transformers"\n' + config)
    return runner_of(folder)


def run(runner, *asked):
    """Runs one batch, and returns each request's outputs or the message of its failure."""
    types = {name: DTYPES[tensor.datatype] for name, tensor in runner.spec.inputs.items()}
    requests = [request_of({name: np.array([[value]], types[name]) for name, value in each.items()}) for each in asked]
    return [
        result.message if isinstance(result, Failure) else {name: t.to_array()[0] for name, t in result.outputs.items()}
        for result in runner.run(requests).results
    ]


def assert_embeds(result, expected):
    np.testing.assert_allclose(result["embedding"], expected, atol=1e-5)


def test_a_text_past_the_limit_fails_alone_unless_it_may_be_cut(tmp_path):
    library, runner = SentenceTransformer(str(write_encoder(tmp_path / "1"))), opened(tmp_path)
    fits, over, huge = run(runner, *({"text_input": "a " * count} for count in (30, 31, 10**6)))
    assert_embeds(fits, library.encode("a " * 30))
    assert fits["prompt_tokens"] == 32 and "has 33;" in over and "has more than" in huge
    assert over.startswith("context_length_exceeded: ") and "truncate" in over
    cut, kept = run(runner, *({"text_input": LONG * 9000, "truncate": truncate} for truncate in (True, False)))
    assert_embeds(cut, library.encode(LONG))
    assert cut["prompt_tokens"] == 32 and kept.startswith("context_length_exceeded")
    lenient = opened(tmp_path, option("truncate", "true"))
    assert_embeds(run(lenient, {"text_input": LONG})[0], library.encode(LONG))
    assert run(lenient, {"text_input": LONG, "truncate": False})[0].startswith("context_length_exceeded")


def test_a_text_is_measured_in_tokens_and_not_in_characters(tmp_path):
    library, runner = SentenceTransformer(str(write_encoder(tmp_path / "1"))), opened(tmp_path)
    padded, endless = run(runner, *({"text_input": f"a{' ' * count}b c"} for count in (26_000, 10**6)))
    assert_embeds(padded, library.encode("a b c"))
    assert "remove its padding" in endless


def test_queries_and_documents_get_their_own_prompts_which_count_as_tokens(tmp_path):
    prompts = {"query": "query: ", "document": "passage: a "}
    library = SentenceTransformer(str(write_encoder(tmp_path / "plain")), prompts=prompts)
    library.save(str(tmp_path / "1"), create_model_card=False)
    runner, kinds = opened(tmp_path), ("query", "search_document", "", "clustering")
    *results, unknown = run(runner, *({"text_input": "a b", "input_type": kind} for kind in kinds))
    for result, encode in zip(results, (library.encode_query, library.encode_document, library.encode), strict=True):
        assert_embeds(result, encode("a b"))
    assert [result["prompt_tokens"] for result in results] == [6, 7, 4] and "input_type is 'clustering'" in unknown
    assert "has 33;" in run(runner, {"text_input": "a " * 29, "input_type": "query"})[0]


def test_a_16_bit_checkpoint_computes_in_32_bits(tmp_path):
    folder = write_encoder(tmp_path / "1", torch.bfloat16)
    library = SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32})
    assert_embeds(run(opened(tmp_path), {"text_input": "a b c"})[0], library.encode("a b c"))


def test_a_reranker_is_known_by_its_model_type_and_cuts_only_documents(tmp_path):
    library = CrossEncoder(str(write_encoder(tmp_path / "plain", **RERANKER)), activation_fn=torch.nn.Identity())
    library.save(str(tmp_path / "1"), create_model_card=False)
    runner = opened(tmp_path)
    cases = [
        ({"query": "a", "document": "b c"}, ("a", "b c"), 6),
        ({"query": "a " * 14, "document": LONG * 9000}, ("a " * 14, LONG), 32),
        ({"query": "a " * 20, "document": "b"}, ("a " * 20, "b"), 24),
        ({"query": "a", "document": LONG, "max_tokens_per_doc": 4}, ("a", "a b c a"), 8),
        ({"query": LONG, "document": "b", "truncate": True}, (LONG, "b"), 32),
    ]
    for asked, pair, count in cases:
        (result,), score = run(runner, asked), library.predict(pair)
        assert (result["score"], result["prompt_tokens"]) == (pytest.approx(score, abs=1e-4), count)
        assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-score)), abs=1e-4)
    assert run(runner, {"query": "a " * 15, "document": LONG})[0].startswith("context_length_exceeded")


def test_a_sparse_encoder_is_refused_by_name(tmp_path):
    sparse = SparseEncoder(str(write_encoder(tmp_path / "plain", head="BertForMaskedLM")))
    sparse.save(str(tmp_path / "1"), create_model_card=False)
    with pytest.raises(ConfigError, match="it is a SparseEncoder"):
        opened(tmp_path, option("task", "embedding"))


@pytest.mark.parametrize(
    ("head", "parameter", "words"),
    [
        ("BertModel", ("task", "translation"), "parameter 'task' is 'translation'"),
        ("BertModel", ("task", "reranking"), "cannot rerank"),
        ("BertModel", ("task", "generation"), "cannot generate"),
        ("BertForMaskedLM", ("task", "generation"), "cannot generate"),
        ("BertModel", ("truncate", "sometimes"), "write true or false"),
        ("BertForQuestionAnswering", ("task", ""), "cannot serve a BertForQuestionAnswering"),
    ],
)
def test_check_refuses_what_a_load_refuses(tmp_path, capsys, head, parameter, words):
    write_encoder(tmp_path / "1", head=head)
    with pytest.raises(ConfigError, match=words):
        opened(tmp_path, option(*parameter))
    assert main(["check", str(tmp_path)]) == 1 and words in capsys.readouterr().out


def test_a_change_to_the_folder_that_a_config_names_makes_a_new_revision(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.pbtxt").write_text(
        'backend: "transformers"' + option("model", write_encoder(tmp_path / "kept"))
    )
    before = revisions_of(tmp_path / "m")[0].id
    assert revisions_of(tmp_path / "m")[0].id == before
    (tmp_path / "kept/config.json").write_text(json.dumps({}))
    assert revisions_of(tmp_path / "m")[0].id != before


@pytest.mark.parametrize(
    ("kind", "lost", "loads"), [({}, "pooler", True), ({}, "layer.1", False), (RERANKER, "classifier", False)]
)
def test_a_missing_weight_is_refused_if_an_output_depends_on_it(tmp_path, capsys, kind, lost, loads):
    path = write_encoder(tmp_path / "1", **kind) / "model.safetensors"
    kept = {name: weight.clone() for name, weight in safetensors.torch.load_file(path).items() if lost not in name}
    path.unlink()
    safetensors.torch.save_file(kept, path)
    (tmp_path / "config.pbtxt").write_text('backend: "transformers"')
    assert main(["check", str(tmp_path)]) == (not loads) and ("lack weights" in capsys.readouterr().out) != loads
    if loads:
        assert_embeds(run(opened(tmp_path), {"text_input": "a"})[0], SentenceTransformer(str(path.parent)).encode("a"))
    else:
        with pytest.raises(ConfigError, match=f"lack weights.*{lost}"):
            opened(tmp_path)


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("*.safetensors", "no weights"),
        ("tok*", "no tokenizer"),
        ("tokenizer.json", "no tokenizer"),
        ("*/config.json", "lacks 1_Pooling"),
    ],
)
def test_a_folder_that_lacks_a_file_is_refused(tmp_path, capsys, lost, words):
    SentenceTransformer(str(write_encoder(tmp_path / "plain"))).save(str(tmp_path / "1"), create_model_card=False)
    for path in (tmp_path / "1").glob(lost):
        path.unlink()
    with pytest.raises(ConfigError, match=words):
        opened(tmp_path)
    assert main(["check", str(tmp_path)]) == 1 and words in capsys.readouterr().out


@pytest.mark.parametrize(
    "write", [lambda folder: write_encoder(folder / "1"), write_decoder], ids=["encoder", "decoder"]
)
@pytest.mark.parametrize("harm", ["cut short", "a tensor less", "another shape"])
def test_check_refuses_weights_that_do_not_fit_their_config(tmp_path, capsys, write, harm):
    write(tmp_path)
    path = tmp_path / "1/model.safetensors"
    (tmp_path / "config.pbtxt").write_text('backend: "transformers"')
    assert main(["check", str(tmp_path)]) == 0
    weights = safetensors.torch.load(path.read_bytes())
    name = next(name for name in sorted(weights) if ".0." in name and weights[name].ndim == 2)
    if harm == "a tensor less":
        del weights[name]
    elif harm == "another shape":
        weights[name] = weights[name][:1].clone()
    data = safetensors.torch.save(weights)
    path.unlink()
    path.write_bytes(data[:-100] if harm == "cut short" else data)
    assert main(["check", str(tmp_path)]) == 1 and "error" in capsys.readouterr().out


def test_weights_that_git_has_not_fetched_are_named_as_such(tmp_path):
    (write_encoder(tmp_path / "1") / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ConfigError, match="git lfs pull"):
        opened(tmp_path)


@pytest.mark.parametrize(("modes", "dense", "width"), [(None, 0, 32), (("mean", "max"), 0, 64), ("cls", 8, 8)])
def test_check_and_a_load_both_refuse_an_output_that_contradicts_the_model(tmp_path, capsys, modes, dense, width):
    plain = write_encoder(tmp_path / ("plain" if modes else "1"))
    if modes:
        head = [modules.Pooling(32, modes), *[modules.Dense(32, dense or 1)] * bool(dense), modules.Normalize()]
        SentenceTransformer(modules=[modules.Transformer(str(plain)), *head]).save(str(tmp_path / "1"), None, False)
    output = 'output {{ name: "{}" data_type: TYPE_FP32 dims: {} }}'.format
    for wrong, words in ((output("embedding", 768), f"has {width} values"), (output("score", 1), "no output 'score'")):
        with pytest.raises(ConfigError, match=words):
            opened(tmp_path, wrong)
        assert main(["check", str(tmp_path)]) == 1 and words in capsys.readouterr().out
    opened(tmp_path, output("embedding", width))
    assert main(["check", str(tmp_path)]) == 0


@pytest.mark.parametrize(("head", "name"), [("FNetForSequenceClassification", "score"), ("FNetModel", "embedding")])
def test_a_model_that_has_no_mask_for_padding_gives_a_text_the_same_answer_in_any_batch(tmp_path, head, name):
    folder = write_encoder(tmp_path / "1")
    config = transformers.FNetConfig(vocab_size=16, hidden_size=16, num_hidden_layers=1, pad_token_id=0)
    getattr(transformers, head)(config).save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(
        json.dumps(json.loads((folder / "tokenizer_config.json").read_text()) | {"model_input_names": ["input_ids"]})
    )
    runner = opened(tmp_path)
    (alone,), (beside, _) = (
        run(runner, {"text_input": "a"}),
        run(runner, {"text_input": "a"}, {"text_input": "b " * 25}),
    )
    assert beside[name] == pytest.approx(alone[name], abs=1e-6)


def test_a_model_that_states_no_limit_of_tokens_gets_one(tmp_path):
    config = transformers.T5Config(vocab_size=384, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "1")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "1")
    assert "1024 tokens" in run(opened(tmp_path), {"text_input": "a" * 30_000})[0]
