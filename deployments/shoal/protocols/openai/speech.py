"""Transcriptions, whose requests are forms with a sound file."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec

from shoal.protocols.openai.calls import Body, ModelCall, column, no_such_input, read_body
from shoal.transports.forms import read_form
from shoal.transports.http import Exchange
from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Tensor, pack_strings, unpack_strings

_TEXT = b"Content-Type: text/plain; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n"
_TIMED = ("verbose_json", "srt", "vtt")


class TranscriptionBody(Body, kw_only=True):
    """A request to write down what is said."""

    file: bytes
    language: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        "prompt": [""],
        "stream": ["false", "False"],
        "temperature": ["0", "0.0"],
        "timestamp_granularities[]": ["segment"],
    }


def read(data: bytes, content_type: bytes) -> TranscriptionBody:
    form = read_form(data, content_type)
    if len(form.files) != 1:
        raise InvalidRequest("the form needs one sound file; in curl, write -F file=@NAME")
    fields: dict[str, Any] = {**form.fields, "file": form.files[0]}
    if form.fields.get("priority", "").isdecimal():
        fields["priority"] = int(fields["priority"][:20])
    body: TranscriptionBody = read_body(fields, TranscriptionBody)
    return body


async def transcribe(call: ModelCall, exchange: Exchange, body: TranscriptionBody) -> None:
    spec, is_timed = call.spec, body.response_format in _TIMED
    if "audio" not in spec.inputs or "text_output" not in spec.outputs or spec.decoupled:
        raise InvalidRequest(f"model {spec.name!r} does not transcribe, which takes audio and text_output")
    shape = tuple(map(abs, spec.inputs["audio"].shape))
    inputs, outputs = {"audio": Tensor("BYTES", shape, pack_strings([body.file]))}, ["text_output"]
    if body.language:
        if "language" not in spec.inputs:
            raise no_such_input(spec, "language")
        inputs["language"] = column(spec, "language", [body.language])
    if is_timed:
        if "timestamps" not in spec.inputs or not {"segments", "duration"} <= spec.outputs.keys():
            raise InvalidRequest(f"model {spec.name!r} gives no timestamps; ask for the response_format json or text")
        inputs["timestamps"] = column(spec, "timestamps", [True])
        outputs += ["segments", "duration"]
    async with contextlib.aclosing(call.responses(inputs, outputs, 0, 1)) as responses:
        given = (await anext(responses)).outputs
    text = b"".join(unpack_strings(given["text_output"].data)).decode(errors="replace").strip()
    segments = msgspec.json.decode(b"".join(unpack_strings(given["segments"].data))) if is_timed else []
    answer: dict[str, object] = {"text": text}
    if body.response_format == "verbose_json":
        answer |= {"task": "transcribe", "language": body.language, "duration": given["duration"].to_array().item()}
        answer["segments"] = [{"id": index, **segment} for index, segment in enumerate(segments)]
    if body.response_format.endswith("json"):
        exchange.respond(200, [msgspec.json.encode(answer)])
    else:
        written = _subtitles(segments, body.response_format) if is_timed else f"{text}\n"
        exchange.respond(200, [written.encode()], _TEXT)


def _subtitles(segments: list[dict[str, Any]], kind: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        whole = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}"
        return f"{whole}{',' if kind == 'srt' else '.'}{milliseconds % 1000:03}"

    cues = [f"{clock(each['start'])} --> {clock(each['end'])}\n{each['text'].strip()}\n\n" for each in segments]
    if kind == "vtt":
        return "".join(["WEBVTT\n\n", *cues])
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))
