"""Sound files as people save them."""

import io
import wave

import av
import numpy as np
import pytest

from shoal_cluster.backends.transformers.media import decode_sound
from shoal_cluster.core.errors import InvalidRequest

RATE = 48_000


def recorded(container, codec, seconds=1):
    """Returns a tone of 440 Hz on the left channel alone."""
    tone = np.sin(2 * np.pi * 440 * np.arange(seconds * RATE) / RATE, dtype=np.float32)
    frame = av.AudioFrame.from_ndarray(np.stack([0.8 * tone, 0 * tone]), "fltp", "stereo")
    frame.rate, frame.pts = RATE, 0
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, RATE, layout="stereo")
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(
    "kind",
    [("wav", "pcm_s24le"), ("flac", "flac"), ("mp3", "mp3"), ("ipod", "aac"), ("webm", "libopus"), ("ogg", "libopus")],
)
def test_a_sound_is_resampled_and_its_channels_are_averaged(kind):
    samples = decode_sound(recorded(*kind), 16_000, 10)
    assert len(samples) == pytest.approx(16_000, rel=0.05) and samples.std() == pytest.approx(0.4 / 2**0.5, rel=0.1)
    assert np.abs(np.fft.rfft(samples[:15_000])).argmax() * 16 / 15 == pytest.approx(440, abs=2)


def test_a_title_in_another_encoding_is_no_fault():
    sound = recorded("wav", "pcm_s16le")
    assert b"Lavf" in sound and len(decode_sound(sound.replace(b"Lavf", "Café".encode("cp1252")), 16_000, 2)) == 16_000


def test_a_tiny_rate_is_refused_before_it_is_resampled():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 3, 0, "NONE", ""))
        sound.writeframes(bytes(200))
    with pytest.raises(InvalidRequest, match="3 Hz"):
        decode_sound(file.getvalue(), 16_000, 600)


def test_a_sound_that_is_too_long_or_names_other_files_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="longer than 2 s"):
        decode_sound(recorded("flac", "flac", 3), 16_000, 2)
    (secret := tmp_path / "secret.wav").write_bytes(recorded("wav", "pcm_s16le"))
    for data in (f"ffconcat version 1.0\nfile {secret}\n".encode(), b"", recorded("flac", "flac")[:30]):
        with pytest.raises(InvalidRequest):
            decode_sound(data, 16_000, 2)
