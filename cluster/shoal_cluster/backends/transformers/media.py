"""Decodes a client's image or sound, within a limit of size. Both raise InvalidRequest for a file that they refuse."""

import io
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps

from shoal_cluster.core.errors import InvalidRequest
from shoal_cluster.core.tensors import Array

# Other formats run a program, as EPS does, or name further files and URLs, as playlists do.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SOUND_FORMATS = ("wav", "flac", "mp3", "ogg", "mp4", "webm", "aac", "aiff", "mpeg")
_LEAST_RATE = 1000  # A frame is resampled whole, so a few bytes at a tiny rate would become gigabytes.
_MAX_ASPECT = 200  # A model scales the shorter side up, and the longer one with it.


def decode_image(data: bytes, max_pixels: int) -> Any:
    """Returns it upright and in RGB, as the library loads a file."""
    try:
        image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        width, height = image.size
        if width * height > max_pixels:
            raise InvalidRequest(
                f"the image has {width} x {height} pixels; send at most {max_pixels}, or raise max_pixels"
            )
        if max(width, height) > _MAX_ASPECT * min(width, height):
            raise InvalidRequest(
                f"the image has {width} x {height} pixels, and one side may be {_MAX_ASPECT} times the other"
            )
        return ImageOps.exif_transpose(image).convert("RGB")
    except InvalidRequest:
        raise
    except Image.UnidentifiedImageError:
        raise InvalidRequest(f"the file is not an image in one of the formats {', '.join(_IMAGE_FORMATS)}") from None
    except Exception as error:  # Each format's reader has errors of its own.
        raise InvalidRequest(f"the image cannot be decoded: {error!s:.200}") from None


def decode_sound(data: bytes, rate: int, max_seconds: int) -> Array:
    """Returns its samples at a rate, with its channels averaged."""
    pieces, room = [], max_seconds * rate
    options = {"format_whitelist": ",".join(_SOUND_FORMATS), "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(data), container_options=options, metadata_errors="ignore") as container:
            resampler = av.AudioResampler("fltp", rate=rate)
            for frame in _frames_of(container):
                if frame and frame.sample_rate < _LEAST_RATE:
                    raise InvalidRequest(f"the sound has a rate of {frame.sample_rate} Hz; send at least {_LEAST_RATE}")
                for piece in resampler.resample(frame):
                    if (room := room - piece.samples) < 0:
                        raise InvalidRequest(f"the sound is longer than {max_seconds} s; cut it, or raise max_seconds")
                    pieces.append(piece.to_ndarray().mean(0))
    except (av.FFmpegError, ValueError, OSError) as error:
        if isinstance(error, InvalidRequest):
            raise
        formats = ", ".join(_SOUND_FORMATS)
        raise InvalidRequest(f"the file cannot be decoded as a sound in one of the formats {formats}") from None
    if not pieces or not np.isfinite(samples := np.concatenate(pieces)).all():
        raise InvalidRequest("the file holds no sound")
    return samples


def _frames_of(container: Any) -> Any:
    """Ends with None, which makes a resampler give up what it holds."""
    if container.streams.audio:
        yield from container.decode(container.streams.audio[0])
        yield None
