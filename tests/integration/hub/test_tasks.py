"""Classification, text to text and speech on real models, against their pipelines, and the uploading of files."""

import io
import json
import shutil
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import requests
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_image

from tests.integration.page.test_status_page import OFFLINE
from tests.support.serving import Served

SENTIMENT, NAMES = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "dslim/bert-base-NER"
RESNET, T5, WHISPER = "microsoft/resnet-50", "google/flan-t5-small", "openai/whisper-tiny"
TEXTS = ["What a fine day!", "Ada Lovelace left London for Paris, and the journey was dreadful. " * 3, "", "Hm."]
ORIGIN = "http://pages.test"
speaks = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the sounds")


@pytest.fixture(scope="module")
def server():
    models = (f"--model={model}" for model in (SENTIMENT, NAMES, RESNET, T5, WHISPER))
    with Served(None, *models, f"--cors-origin={ORIGIN}") as served:
        yield served


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none", max_retries=0)


def pipeline(task, model, **options):
    import transformers

    return transformers.pipeline(task, model, **options)


def post(server, model, route="generate", **options):
    return requests.post(f"http://{server.http}/v2/models/{model.split('/')[1]}/{route}", timeout=200, **options)


def at_once(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def runtime_of(server, model):
    return server.get(f"/v2/models/{model.split('/')[1]}/config").json()["parameters"]["runs_on"]["string_value"]


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def photo(name):
    return Image.fromarray(load_sample_image(f"{name}.jpg"))


def spoken(text):
    """Returns the samples at 16 kHz, and a WAV file of them."""
    said = subprocess.run(["espeak-ng", "-s", "140", "--stdout", text], capture_output=True, check=True).stdout
    samples = resample_poly(np.frombuffer(said[44:], np.int16).astype(float), 16_000, 22_050).astype(np.int16)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(samples.tobytes())
    return samples / np.float32(2**15), file.getvalue()


def test_texts_get_the_pipelines_labels_and_a_long_one_fails_alone(server):
    asked = [{"text_input": text} for text in [*TEXTS, "word " * 600]] + [
        {"text_input": "word " * 600, "truncate": True}
    ]
    *answers, long, cut = at_once(lambda body: post(server, SENTIMENT, json=body).json(), asked)
    library = pipeline("text-classification", SENTIMENT, truncation=True)
    for answer, text in zip([*answers, cut], [*TEXTS, "word " * 600], strict=True):
        (expected,) = library(text)
        assert (answer["label"], answer["score"]) == (expected["label"], pytest.approx(expected["score"], abs=1e-4))
    assert "context_length_exceeded" in long["error"] and runtime_of(server, SENTIMENT).startswith("OpenVINO in fp32")


def test_entities_are_the_pipelines(server):
    answers = at_once(lambda text: json.loads(post(server, NAMES, json={"text_input": text}).json()["entities"]), TEXTS)
    library = pipeline("token-classification", NAMES, aggregation_strategy="simple")
    for answer, text in zip(answers, TEXTS, strict=True):
        assert answer == [entity | {"score": pytest.approx(entity["score"], abs=1e-4)} for entity in library(text)]
    assert "London" in [entity["word"] for entity in answers[1]] and "OpenVINO in" in runtime_of(server, NAMES)


def test_an_image_gets_the_pipelines_labels_however_it_is_sent(server, tmp_path):
    (path := tmp_path / "flower.jpg").write_bytes(encoded(photo("flower")))
    expected, url = pipeline("image-classification", RESNET)(str(path)), f"{server.http}/v2/models/resnet-50/generate"
    for flags in (["-F", f"file=@{path}"], ["--data-binary", f"@{path}"], ["-T", path, "-XPOST"]):
        answer = json.loads(subprocess.run(["curl", "-s", *flags, url], capture_output=True, check=True).stdout)
        assert answer["label"] == [entry["label"] for entry in expected]
        assert answer["score"] == pytest.approx([entry["score"] for entry in expected], abs=1e-4)
    assert runtime_of(server, RESNET).startswith("OpenVINO in fp32")


def test_each_file_of_a_form_is_a_row_and_a_photo_is_turned_upright(server):
    (exif := Image.Exif())[0x0112] = 6
    lying = encoded(photo("china").rotate(90, expand=True), "PNG", exif=exif)
    files = [("file", data) for data in (encoded(photo("china"), "PNG"), lying, encoded(photo("flower").convert("L")))]
    outputs = {output["name"]: output for output in post(server, RESNET, "infer", files=files).json()["outputs"]}
    scores = np.reshape(outputs["score"]["data"], outputs["score"]["shape"])
    assert scores.shape == (3, 5) and np.allclose(scores[0], scores[1], atol=1e-5)


def test_a_file_that_is_no_image_or_decodes_too_large_fails_only_its_sender(server):
    good = encoded(photo("flower"))
    bad = [
        b"%!PS-Adobe-3.0 EPSF-3.0",
        good[:2000],
        b"",
        *(encoded(Image.new("1", s), "PNG") for s in [(8000, 8000), (9000, 2)]),
    ]
    answers = at_once(lambda data: post(server, RESNET, files={"file": data}), [good, *bad, good])
    assert [answer.status_code for answer in answers] == [200, *[400] * len(bad), 200]
    assert "max_pixels" in answers[4].text and answers[0].json()["label"] == answers[-1].json()["label"]


def test_t5_gives_the_librarys_text_in_a_batch_and_with_a_seed(server, client):
    import torch
    import transformers

    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )

    def library(prompt, **options):
        torch.manual_seed(3)
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), **options)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    asked = [("Translate to German: The house is small.", 30), ("What is two and two?", 30), ("Write a poem.", 3)]
    answers = at_once(
        lambda each: client.completions.create(model=T5, prompt=each[0], max_tokens=each[1], temperature=0), asked
    )
    assert [answer.choices[0].text for answer in answers] == [library(text, max_new_tokens=n) for text, n in asked]
    assert [answer.choices[0].finish_reason for answer in answers] == ["stop", "stop", "length"]
    sampled = post(server, T5, json={"text_input": "Write a poem.", "max_tokens": 9, "temperature": 1, "seed": 3})
    assert sampled.json()["text_output"] == library("Write a poem.", max_new_tokens=9, do_sample=True)
    assert "num_beams" in post(server, T5, json={"text_input": "Write a poem.", "num_beams": 4}).json()["error"]


@speaks
def test_transcriptions_are_the_pipelines_and_a_bad_file_fails_alone(server, client):
    sounds = [spoken(text) for text in ("Hello, how are you today?", "One two three four five.")]
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:9/a.mp3\n#EXT-X-ENDLIST\n"

    def transcribe(data):
        try:
            return client.audio.transcriptions.create(model=WHISPER, file=("a.wav", data), language="en").text
        except openai.BadRequestError as error:
            return error.message

    *answers, junk, linked = at_once(transcribe, [*(file for _, file in sounds), b"\0" * 99, playlist])
    library = pipeline("automatic-speech-recognition", WHISPER)
    assert answers == [library(samples, language="en")["text"].strip() for samples, _ in sounds]
    assert "how are you" in answers[0].lower() and "cannot be decoded" in junk and "cannot be decoded" in linked
    with pytest.raises(openai.BadRequestError, match="several values"):
        client.audio.transcriptions.create(model=WHISPER, file=b"a", timestamp_granularities=["word", "segment"])
    assert post(server, WHISPER, data=sounds[0][1], headers={"Content-Type": "audio/wav"}).json()["duration"] > 1


@speaks
def test_a_long_sound_is_transcribed_to_its_end_with_its_times(client):
    first, last = spoken("Good morning to you all.")[1], spoken("Thank you very much.")[1]
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(first[44:] + bytes(2 * 16_000 * 30) + last[44:])
    options = {"model": WHISPER, "file": ("a.wav", file.getvalue()), "language": "en"}
    verbose = client.audio.transcriptions.create(**options, response_format="verbose_json")
    assert "thank you" in verbose.text.lower() and 30 < verbose.segments[-1].end <= verbose.duration + 0.01
    subtitles = client.audio.transcriptions.create(**options | {"file": ("a.wav", first)}, response_format="srt")
    assert subtitles.startswith("1\n00:00:00,000 --> 00:00:0")


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs a browser")
def test_a_page_of_a_named_origin_can_run_a_model_and_nothing_else(server):
    calls = """async url => {
        const call = (path, method, body) => fetch(url + path, {
            method, body, headers: {"Content-Type": "application/json", "Authorization": "Bearer any"},
        }).then(response => response.status, () => "blocked");
        const model = "/v2/models/distilbert-base-uncased-finetuned-sst-2-english";
        return [
            await call(model + "/generate", "POST", '{"text_input": "fine"}'),
            await call(model + "/generate", "POST", "{"),
            await call("/v2/repository/models/resnet-50/unload", "POST", "{}"),
            await call("/shoal/status", "GET"),
        ];
    }"""
    flags = [flag for flag in OFFLINE if "host-resolver" not in flag]
    flags.append(f"--host-resolver-rules=MAP *.test {server.http}, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        outcomes = []
        for origin in (ORIGIN, "http://other.test"):
            page.goto(f"{origin}/v2")
            outcomes.append(page.evaluate(calls, f"http://{server.http}"))
    assert outcomes == [[200, 400, "blocked", "blocked"], ["blocked"] * 4]
