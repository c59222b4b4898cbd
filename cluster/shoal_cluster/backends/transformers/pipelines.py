"""Classification and speech recognition, through the pipelines of Transformers."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.model import Outputs
from shoal_cluster.backends.transformers import media
from shoal_cluster.backends.transformers.passes import passes_of
from shoal_cluster.backends.transformers.pretrained import (
    TEXT_INPUTS,
    Pretrained,
    require_vocabulary,
    require_weights,
    tensor,
    texts,
)
from shoal_cluster.backends.transformers.ruler import ruler_of
from shoal_cluster.backends.transformers.runtimes import choose_runtime, probe_texts
from shoal_cluster.core.errors import ConfigError, InvalidRequest
from shoal_cluster.core.tensors import Array

_AGGREGATIONS = ("simple", "first", "average", "max", "none")
_MAX_PIXELS = 50_000_000
_MAX_SECONDS = 600
_IMAGES_PER_PASS = 8


class _Pipelined(Pretrained):
    """Has the rows of a batch go through a pipeline, and turns each of its results into a row of outputs."""

    task: ClassVar[str]

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        options = {"device": self.device, "dtype": self.dtype, "trust_remote_code": self.is_trusted}
        self._pipeline = transformers.pipeline(self.task, str(folder), **options)
        require_weights(self._pipeline.model)
        if self._pipeline.tokenizer is not None:
            require_vocabulary(self._pipeline.tokenizer)

    def infer(self, inputs: dict[str, Array]) -> Outputs:
        results = {row: self._outputs_of(result) for row, result in self._results(inputs)}
        filler = next(iter(results.values()), {})  # The outputs of a refused row are discarded.
        rows = [results.get(row, filler) for row in range(len(next(iter(inputs.values()))))]
        return {name: np.array([row[name] for row in rows], _dtype_of(values)) for name, values in filler.items()}

    def _results(self, inputs: dict[str, Array]) -> Iterable[tuple[int, Any]]:
        """Returns the pipeline's result for each row that it does not refuse."""
        raise NotImplementedError

    def _outputs_of(self, result: Any) -> dict[str, list[Any]]:
        raise NotImplementedError


def _dtype_of(values: list[Any]) -> type:
    return object if isinstance(values[0], str) else np.float32


class _OfText(_Pipelined):
    """Takes a text in each row."""

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        self._ruler = ruler_of(self._pipeline.tokenizer, self._pipeline.model)
        self._options: dict[str, Any] = {}
        self._can_pad = self._ignores_padding()

    def speed_up(self, folder: Path, context: ModelContext) -> str:
        def probe() -> list[float]:
            results = [result for batch in probe_texts(self._ruler.limit) for result in self._run(batch)]
            return [0.0, *(entry["score"] for result in results for entry in result)]

        return choose_runtime(self._pipeline.model, probe, folder, context)

    def _results(self, inputs: dict[str, Array]) -> Iterator[tuple[int, Any]]:
        by_row = dict(enumerate(texts(inputs["text_input"])))
        counts = self.keep_fitting(by_row, list(by_row), self._ruler, inputs)
        rows = list(by_row)
        for indices in passes_of(counts, self._pipeline.device):
            own = [rows[index] for index in indices]
            yield from zip(own, self._run([by_row[row] for row in own]), strict=True)

    def _run(self, batch: list[str]) -> Any:
        return self._pipeline(batch, batch_size=len(batch) if self._can_pad else 1, **self._options)

    def _ignores_padding(self) -> bool:
        """Padding on the left moves a text's positions, and some networks, such as FNet, have no mask for it."""
        tokenizer, model = self._pipeline.tokenizer, self._pipeline.model
        # A decoder finds its last token by the config's padding.
        if tokenizer.pad_token_id is None or tokenizer.pad_token_id != getattr(model.config, "pad_token_id", None):
            return False
        batch = probe_texts(self._ruler.limit)[0]
        with torch.no_grad():
            alone, padded = (
                model(**tokenizer(rows, padding=True, truncation=True, return_tensors="pt").to(model.device)).logits[0]
                for rows in (batch[:1], batch)
            )
        tolerance = 1e-4 if alone.dtype == torch.float32 else 2e-2
        return bool((alone - padded[: len(alone)]).abs().max() <= tolerance * alone.abs().max())


class _Classifier(_Pipelined):
    """Gives the labels that score highest, in that order."""

    default_top_k: ClassVar[int]

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        self._top_k = min(context.whole_number("top_k") or self.default_top_k, self._pipeline.model.config.num_labels)

    def tensors(self) -> str:
        return tensor("output", "label", "STRING", self._top_k) + tensor("output", "score", "FP32", self._top_k)

    def _outputs_of(self, result: Any) -> dict[str, list[Any]]:
        return {"label": [str(entry["label"]) for entry in result], "score": [entry["score"] for entry in result]}


class TextClassifier(_Classifier, _OfText):
    """Labels a text."""

    task = "text-classification"
    default_top_k = 1

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        self._options = {"top_k": self._top_k, "truncation": True}

    def tensors(self) -> str:
        return TEXT_INPUTS + super().tensors()


class TokenClassifier(_OfText):
    """Finds the entities in a text."""

    task = "token-classification"

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        if (strategy := context.parameters.get("aggregation_strategy", "simple").strip()) not in _AGGREGATIONS:
            raise ConfigError(
                f"parameter 'aggregation_strategy' is {strategy!r}; use one of {', '.join(_AGGREGATIONS)}"
            )
        self._options = {"aggregation_strategy": strategy}

    def tensors(self) -> str:
        return TEXT_INPUTS + tensor("output", "entities", "STRING")

    def _outputs_of(self, result: Any) -> dict[str, list[Any]]:
        return {"entities": [json.dumps(result, ensure_ascii=False, default=lambda number: number.item())]}


class ImageClassifier(_Classifier):
    """Labels an image."""

    task = "image-classification"
    batch_size = 16
    default_top_k = 5

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        self._max_pixels = context.whole_number("max_pixels") or _MAX_PIXELS
        self._per_pass = 1
        samples = (self._pipeline.preprocess(image)["pixel_values"] for image in _probe_images())
        if len({sample.shape for sample in samples}) == 1:  # Otherwise the pipeline would pad the smaller images.
            self._per_pass = _IMAGES_PER_PASS

    def speed_up(self, folder: Path, context: ModelContext) -> str:
        def probe() -> list[float]:
            images = _probe_images()
            return [result[0]["score"] for batch in (images, images[:1]) for result in self._run(batch)]

        return choose_runtime(self._pipeline.model, probe, folder, context)

    def tensors(self) -> str:
        return tensor("input", "image", "STRING") + super().tensors()

    def _results(self, inputs: dict[str, Array]) -> Iterable[tuple[int, Any]]:
        rows = []

        def images() -> Iterator[Any]:
            """The pipeline scales each down before it takes the next, so only one is held at its full size."""
            for row, data in enumerate(inputs["image"].flat):
                try:
                    yield media.decode_image(data, self._max_pixels)
                except InvalidRequest as error:
                    self.refuse(row, str(error))
                else:
                    rows.append(row)

        results = self._run(images())
        return zip(rows, results, strict=True)

    def _run(self, images: Iterable[Any]) -> list[Any]:
        return list(self._pipeline(images, batch_size=self._per_pass, top_k=self._top_k))


def _probe_images() -> list[Any]:
    gradients = [Image.linear_gradient("L"), Image.radial_gradient("L"), Image.linear_gradient("L").rotate(90)]
    return [Image.merge("RGB", gradients).resize((320, 240)), Image.merge("RGB", gradients[::-1]).resize((99, 400))]


class Transcriber(_Pipelined):
    """Writes down what is said in a sound."""

    task = "automatic-speech-recognition"
    batch_size = 4

    def __init__(self, folder: Path, context: ModelContext) -> None:
        super().__init__(folder, context)
        self._max_seconds = context.whole_number("max_seconds") or _MAX_SECONDS
        self._rate: int = self._pipeline.feature_extractor.sampling_rate
        self._is_whisper: bool = self._pipeline.type == "seq2seq_whisper"
        config = getattr(self._pipeline.model, "generation_config", None)
        self._languages = {token.strip("<|>") for token in getattr(config, "lang_to_id", None) or ()}

    def tensors(self) -> str:
        own = tensor("input", "audio", "STRING") + tensor("input", "language", "STRING", optional=True)
        own += tensor("output", "text_output", "STRING") + tensor("output", "duration", "FP32")
        timed = tensor("input", "timestamps", "BOOL", optional=True) + tensor("output", "segments", "STRING")
        return own + timed * self._is_whisper

    def _results(self, inputs: dict[str, Array]) -> Iterator[tuple[int, Any]]:
        groups: dict[tuple[str, bool, int | None], dict[int, Array]] = {}
        for row, data in enumerate(inputs["audio"].flat):
            try:
                language = self._language(*texts(inputs["language"][row])) if "language" in inputs else ""
                samples = media.decode_sound(data, self._rate, self._max_seconds)
            except InvalidRequest as error:
                self.refuse(row, str(error))
                continue
            # Whisper pads a short sound to one length anyway, and needs timestamps to get through a longer one.
            is_short = self._is_whisper and len(samples) <= self._pipeline.feature_extractor.n_samples
            is_timed = self._is_whisper and (
                not is_short or ("timestamps" in inputs and inputs["timestamps"][row].item())
            )
            groups.setdefault((language, is_timed, None if is_short else row), {})[row] = samples
        for (language, is_timed, _), sounds in groups.items():
            options = {"language": language} if language else {}
            results = self._pipeline(
                list(sounds.values()), batch_size=len(sounds), return_timestamps=is_timed or None, **options
            )
            for (row, samples), result in zip(sounds.items(), results, strict=True):
                yield row, result | {"duration": len(samples) / self._rate}

    def _language(self, asked: str) -> str:
        """Returns what to tell the model, which is nothing if it knows only English."""
        name = asked.strip().lower()
        if (code := TO_LANGUAGE_CODE.get(name, name)) in self._languages:
            return str(code)
        if not name or (code == "en" and not self._languages):
            return ""
        raise InvalidRequest(f"the model knows no language {asked[:40]!r}; give a code such as en, or leave it out")

    def _outputs_of(self, result: Any) -> dict[str, list[Any]]:
        duration, segments = result["duration"], []
        for chunk in result.get("chunks", ()):
            start, end = (duration if time is None else min(time, duration) for time in chunk["timestamp"])
            segments.append({"start": start, "end": end, "text": chunk["text"]})
        text = result["text"]
        return {"text_output": [text], "duration": [duration], "segments": [json.dumps(segments, ensure_ascii=False)]}
