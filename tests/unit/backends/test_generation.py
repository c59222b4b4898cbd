"""Tiny decoders of many families, through the real backend, against their library's `generate`."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from shoal.cli.main import main
from shoal_cluster.backends.execution import BufferedExecution
from shoal_cluster.backends.transformers import generation
from shoal_cluster.backends.transformers.generation import Completion
from shoal_cluster.core.errors import Code, ConfigError
from shoal_cluster.core.request import Failure
from shoal_cluster.core.tensors import DTYPES
from tests.support.specs import request_of, runner_of
from tests.support.tiny_models import BATCHED, CONTEXT, LONE, Library, tokenizer_of, write_decoder

PROMPTS = [
    "the Work",
    "You may reproduce and distribute copies of the Work or Derivative Works thereof in any",
    "a b a",
]
both_decoders = pytest.mark.parametrize("family", ["llama", "lfm2"])


def answers(runner, *asked, pause=2):
    """Each request joins `pause` steps after the one before. Returns the results of each."""
    iterations, executions = runner.backend.iterations, []
    for inputs in asked:
        arrays = {
            name: np.array([[value]], DTYPES[runner.spec.inputs[name].datatype]) for name, value in inputs.items()
        }
        executions.append(BufferedExecution(1))
        runner.run([request_of(arrays)], executions[-1])
        for _ in range(pause):
            iterations.run(iterations.next_batch())
    while iterations:
        iterations.run(iterations.next_batch())
    return [execution.wait()[0] for execution in executions]


def text_of(results):
    assert not isinstance(results[-1], Failure), results[-1]
    return b"".join(response.outputs["text_output"].to_array().item() for response in results).decode()


def last(results, name):
    return results[-1].outputs[name].to_array().item()


def say(runner, prompt, **settings):
    given = {"text_input": prompt} if isinstance(prompt, str) else {"messages": json.dumps(prompt)}
    return answers(runner, given | settings)[0]


@pytest.mark.parametrize("tokens", ["bytes", "pieces"])
@pytest.mark.parametrize("family", [*BATCHED, *LONE])
def test_a_family_gives_its_librarys_text_alone_and_staggered(tmp_path, caplog, family, tokens):
    runner, library = runner_of(write_decoder(tmp_path, family, tokens, min_new_tokens=5)), Library(tmp_path / "1")
    asked = [{"text_input": prompt, "max_tokens": count} for prompt, count in zip(PROMPTS, (26, 9, 14), strict=True)]
    expected = [library(each["text_input"], max_new_tokens=each["max_tokens"]) for each in asked]
    assert [text_of(answers(runner, each)[0]) for each in asked] == expected
    assert list(map(text_of, answers(runner, *asked))) == expected
    assert all(expected) and ("runs each request alone" in caplog.text) == (family in LONE)


@both_decoders
@pytest.mark.parametrize(
    "config",
    [
        {"no_repeat_ngram_size": 1, "max_new_tokens": 60},
        {"suppress_tokens": list(range(3, 300)), "begin_suppress_tokens": list(range(300, 390))},
        {"do_sample": True},
        {"do_sample": True, "temperature": 3.0, "min_p": 0.2, "typical_p": 0.8, "repetition_penalty": 1.5},
        {"eos_token_id": list(range(2, 300)), "min_new_tokens": 6},
        {"forced_eos_token_id": 77, "sequence_bias": [[[90], 6.0]], "bad_words_ids": [[90, 90]]},
        {"max_length": 11, "max_new_tokens": None},
        {"stop_strings": ["e", "t"]},
        {"num_beams": 3},
        {"guidance_scale": 2.0},
        {"cache_implementation": "static", "return_dict_in_generate": False, "use_cache": True},
    ],
    ids=lambda config: "-".join(config),
)
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_the_generation_config_holds(tmp_path, family, config):
    runner = runner_of(write_decoder(tmp_path, family, **{"max_new_tokens": 12} | config))
    library, prompts = Library(tmp_path / "1"), PROMPTS[::2]
    results = answers(runner, *({"text_input": prompt, "seed": 5} for prompt in prompts))
    assert list(map(text_of, results)) == [library(prompt, seed=5, cache_implementation=None) for prompt in prompts]


@both_decoders
def test_a_requests_own_settings_go_to_the_library_and_touch_no_neighbour(tmp_path, family):
    runner, library = runner_of(write_decoder(tmp_path, family, max_new_tokens=12)), Library(tmp_path / "1")
    cases = [
        ({"temperature": 2.7, "seed": 1}, {"do_sample": True, "temperature": 2.7, "seed": 1}),
        ({"temperature": 9, "top_k": -1, "seed": 2}, {"do_sample": True, "temperature": 9.0, "top_k": 0, "seed": 2}),
        ({"top_p": 0.9, "seed": 3}, {"do_sample": True, "top_p": 0.9, "seed": 3}),
        ({"repetition_penalty": 0.01}, {"repetition_penalty": 0.01}),
        ({"top_k": -1, "top_p": 1, "seed": 4}, {}),
        ({"temperature": 0, "top_k": 5}, {}),
    ]
    results = answers(runner, *({"text_input": "the Work"} | settings for settings, _ in cases))
    assert list(map(text_of, results)) == [library("the Work", **options) for _, options in cases]


@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 1.5), (-2, 1)])
def test_penalties_follow_openais_formula(tmp_path, frequency, presence):
    runner, library = runner_of(write_decoder(tmp_path, suppress_tokens=list(range(392)))), Library(tmp_path / "1")
    length = len(library.tokenizer("the Work").input_ids)

    def penalise(tokens, scores):
        said, scores = tokens[0, length:].tolist(), scores.clone()
        for token in set(said):
            scores[0, token] -= said.count(token) * frequency + presence
        return scores

    expected = library("the Work", max_new_tokens=20, logits_processor=[penalise])
    assert expected != library("the Work", max_new_tokens=20)
    assert (
        text_of(say(runner, "the Work", max_tokens=20, frequency_penalty=frequency, presence_penalty=presence))
        == expected
    )


@both_decoders
def test_the_reason_and_the_counts_are_told_also_in_one_response(tmp_path, family):
    runner = runner_of(write_decoder(tmp_path, family, suppress_tokens=[2]))
    streamed, (whole,) = say(runner, "a b a"), say(runner, "a b a", stream=False)
    assert text_of([whole]) == text_of(streamed) and last(streamed, "finish_reason") == b"length"
    assert last([whole], "prompt_tokens") + last([whole], "completion_tokens") == CONTEXT
    stopped = say(runner, "a b a", stop=(stop := text_of(streamed)[:4]))
    assert text_of(stopped).startswith(stop) and last(stopped, "finish_reason") == b"stop" and len(stopped) <= 4


@both_decoders
def test_a_request_that_is_left_with_no_token_fails_alone(tmp_path, family):
    config = {"suppress_tokens": list(range(397)), "no_repeat_ngram_size": 1, "max_new_tokens": 8}
    runner = runner_of(write_decoder(tmp_path, family, **config))
    good, bad = answers(runner, {"text_input": "a"}, {"text_input": "a", "temperature": 1}, pause=0)
    assert text_of(good) == Library(tmp_path / "1")("a") and bad[-1].code is Code.INTERNAL


def test_a_prompt_past_the_context_says_so(tmp_path):
    runner = runner_of(write_decoder(tmp_path))
    for prompt in ("a " * CONTEXT, " " * 101 * CONTEXT):
        assert say(runner, prompt)[0].message.startswith("context_length_exceeded: ")


def test_an_architecture_whose_batches_differ_runs_alone_and_one_that_mixes_requests_is_refused(tmp_path, monkeypatch):
    write_decoder(tmp_path)
    llama = transformers.models.llama.modeling_llama
    forward, shared = llama.LlamaModel.forward, []

    def without_mask(self, *arguments, attention_mask=None, **options):
        return forward(self, *arguments, **options)

    def with_one_cache(self, *arguments, cache=None, **options):
        shared[:] = shared if cache.get_seq_length() else [cache]
        return forward(self, *arguments, cache=shared[0], **options)

    monkeypatch.setattr(llama.LlamaModel, "forward", without_mask)
    results = answers(runner_of(tmp_path), *({"text_input": prompt, "max_tokens": 9} for prompt in PROMPTS))
    assert list(map(text_of, results)) == [Library(tmp_path / "1")(prompt, max_new_tokens=9) for prompt in PROMPTS]
    monkeypatch.setattr(llama.LlamaModel, "forward", with_one_cache)
    with pytest.raises(ConfigError, match="LlamaForCausalLM cannot serve several requests"):
        runner_of(tmp_path)


def test_missing_weights_are_refused_and_the_older_format_is_read(tmp_path):
    path = write_decoder(tmp_path) / "1/model.safetensors"
    expected, weights = Library(tmp_path / "1")("a", max_new_tokens=5), safetensors.torch.load(path.read_bytes())
    path.unlink()
    torch.save(weights, tmp_path / "1/pytorch_model.bin")
    assert text_of(say(runner_of(tmp_path), "a", max_tokens=5)) == expected
    del weights["lm_head.weight"]
    torch.save(weights, tmp_path / "1/pytorch_model.bin")
    with pytest.raises(ConfigError, match=r"lack weights .* lm_head"):
        runner_of(tmp_path)


@pytest.mark.parametrize("fields", [{"do_sample": True, "temperature": 0.0}, {"repetition_penalty": -1.0}])
def test_a_generation_config_that_the_library_refuses_passes_neither_check_nor_a_load(tmp_path, fields):
    path = write_decoder(tmp_path) / "1/generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(ConfigError, match="strictly positive"):
        runner_of(tmp_path)
    assert main(["check", str(tmp_path)]) == 1


CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
KNOWING = """{% for m in messages %}{% if m.role in ['user', 'developer'] %}{{ m.role }} {{ m.content }}{% endif %}
{% for call in m.tool_calls %}{{ call.function.name }} {{ call.function.arguments.a }}{% endfor %}{% endfor %}"""


def test_a_developer_is_the_system_unless_the_template_knows_the_role(tmp_path):
    for template, role in ((None, "system"), (KNOWING, "developer")):
        runner = runner_of(folder := write_decoder(tmp_path / role, template=template, max_new_tokens=8))
        expected = Library(folder / "1")([{"role": role, "content": "You may"}])
        assert text_of(say(runner, [{"role": "developer", "content": "You may"}])) == expected


def test_a_message_reaches_the_template_or_is_refused(tmp_path):
    plain = runner_of(write_decoder(tmp_path / "plain"))
    knowing = runner_of(write_decoder(tmp_path / "knowing", template=KNOWING, max_new_tokens=8))
    assert text_of(say(knowing, [CALL])) == Library(tmp_path / "knowing/1")("add 1")
    assert "drop message 0, with its tool_calls" in say(plain, [CALL])[0].message
    assert "drop message 1, with its role 'tool'" in say(knowing, [CALL, {"role": "tool", "content": "2"}])[0].message
    assert "its content beside tool_calls" in say(knowing, [CALL | {"content": "Let me see."}])[0].message
    for bad in (3, [3], [{}], [{"role": "assistant", "tool_calls": [3]}]):
        assert answers(plain, {"messages": json.dumps(bad)})[0][0].code is Code.INVALID_ARGUMENT


def test_a_setting_that_comes_as_a_parameter_is_refused(tmp_path):
    runner = runner_of(write_decoder(tmp_path))
    for name, is_refused in (("max_new_tokens", True), ("sampling_parameters", True), ("tenant", False)):
        request = request_of({"text_input": np.array([["a"]], object)})
        request.parameters = {name: 1}
        runner.run([request], execution := BufferedExecution(1))
        while iterations := runner.backend.iterations:
            iterations.run(iterations.next_batch())
        assert isinstance(execution.wait()[0][-1], Failure) == is_refused


def with_byte_fallback():
    vocabulary = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{n:02X}>" for n in range(256))]
    return transformers.LlamaTokenizer({piece: n for n, piece in enumerate(vocabulary)}, [("▁", "a"), ("▁", "b")])


@pytest.mark.parametrize("make", [lambda: tokenizer_of("bytes"), with_byte_fallback])
@pytest.mark.parametrize(("prompt", "text"), [("a b a", " b a b"), ("a\n", "    b 😀é\n"), ("a \ufffd", " b\ufffd a")])
def test_text_arrives_in_whole_characters_with_its_spaces(make, prompt, text):
    tokenizer = make()
    start, whole = tokenizer(prompt).input_ids, tokenizer(prompt + text).input_ids
    completion = Completion(tokenizer, start, [])
    pieces = [completion.extend([token], is_last=False) for token in whole[len(start) :]]
    assert "".join(pieces) == text and completion.extend([], is_last=True) == ""


def test_decoding_a_token_does_not_read_all_the_text_again(monkeypatch):
    tokenizer = with_byte_fallback()
    completion = Completion(tokenizer, tokenizer("a").input_ids, [" b b"])
    monkeypatch.setattr(type(tokenizer), "decode", None)
    assert [completion.extend([token], is_last=False) for token in (6, 7, 7)] == [" a", " b", " b"]
    assert completion.has_stopped


@both_decoders
def test_a_prompt_is_read_between_the_steps_of_another_stream_and_gives_the_same_text(tmp_path, monkeypatch, family):
    runner = runner_of(write_decoder(tmp_path, family, min_new_tokens=5))
    asked = [{"text_input": prompt, "max_tokens": 12, "temperature": 1, "seed": 7} for prompt in PROMPTS[:2]]
    expected = [text_of(answers(runner, each)[0]) for each in asked]
    monkeypatch.setattr(generation, "monotonic", lambda: 0)  # Each read then stops after one layer.
    iterations, model = runner.backend.iterations, runner.backend.make_model()
    chat, prompt = BufferedExecution(1), BufferedExecution(1)
    for inputs, execution in zip(asked, (chat, prompt), strict=True):
        arrays = {
            name: np.array([[value]], DTYPES[runner.spec.inputs[name].datatype]) for name, value in inputs.items()
        }
        runner.run([request_of(arrays)], execution)
        model.max_wait_s = math.inf if execution is chat else 0
        iterations.run(iterations.next_batch())
    for _ in range(5):
        iterations.run(iterations.next_batch())
    assert len(chat._results[0]) > 4 and not prompt._results[0]
    while iterations:
        iterations.run(iterations.next_batch())
    assert [text_of(execution.wait()[0]) for execution in (chat, prompt)] == expected
