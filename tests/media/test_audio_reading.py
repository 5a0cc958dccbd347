"""Decoding audio: downmixing, track selection and timing."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from scipy.io import wavfile

from core.clips import Clip
from core.files import InputError
from data import get_sample_times, load_panels, load_waveforms, read_duration
from media.audio import AudioReader

TONE_RMS = 8000 / 32_768 / 2**0.5


def write_tone_video(name, track_gains, frame_count=10, seconds=1, offset=0, layout=None):
    """Write grey frames at 10 fps and a tone, starting at `offset` seconds. Return the clip.

    `track_gains` has a list of channel gains for each audio track.
    """
    tone = np.sin(np.arange(8000 * seconds) / 3) * 8000
    with av.open(name, "w") as container:
        video = container.add_stream("libx264", 10, width=32, height=32)
        streams = [container.add_stream("pcm_s16le", 8000, layout=layout or f"{len(gains)}c") for gains in track_gains]
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 128, np.uint8), "rgb24")
            frame.pts = 10 * offset + index
            frame.time_base = Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        for stream, gains in zip(streams, track_gains, strict=True):
            samples = np.outer(tone, gains).astype(np.int16).reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(samples, "s16", stream.codec_context.layout)
            frame.sample_rate = 8000
            frame.time_base = Fraction(1, 8000)
            frame.pts = 8000 * offset
            container.mux(stream.encode(frame))
    return Clip("a", Path(name), Path(name))


def test_stereo_is_averaged_and_missing_samples_are_zero():
    wavfile.write("a.wav", 8000, np.tile(np.float32([0.2, 0.4]), (8000, 1)))
    with AudioReader(Path("a.wav"), 8000) as audio:
        assert pytest.approx(np.tile([0, 0.3, 0], (8000, 1))) == audio.read_window(0.5, 3).reshape(3, -1).T


@pytest.mark.parametrize(
    ("track_gains", "options"),
    [
        ([[1, -1]], {}),
        ([[0], [1]], {}),
        ([[1] * 9], {"layout": "9 channels"}),
        ([[1]], {"offset": 30}),
        ([[1]], {"seconds": 5}),
    ],
    ids=["inverted channel", "silent first track", "nine channels", "start offset", "audio longer than video"],
)
def test_unusual_audio_keeps_its_level(track_gains, options):
    clip = write_tone_video("a.mkv", track_gains, **options)
    duration = read_duration(clip)
    assert duration == pytest.approx(1, abs=0.11)
    times = get_sample_times(clip, duration)
    assert load_waveforms(clip, times, 8000, 0.5)[0].std() == pytest.approx(TONE_RMS, rel=0.05)
    assert load_panels(clip, times, 1)[0].mean() == pytest.approx(128, abs=3)


def test_single_frame_lasts_as_long_as_the_audio():
    clip = write_tone_video("a.mkv", [[1]], frame_count=1, seconds=6)
    assert read_duration(clip) == pytest.approx(6, abs=0.1)
    assert len(load_panels(clip, [1, 5], 6)) == 2


def test_audio_track_is_selected_by_index():
    path = write_tone_video("a.mkv", [[0], [1], [0.5]]).audio
    for track_index, expected_index, gain in (None, 1, 1), (0, 0, 0), (2, 2, 0.5):
        with AudioReader(path, 8000, track_index) as audio:
            assert (audio.track_index, audio.track_count) == (expected_index, 3)
            assert audio.read_window(0.5, 0.5).std() == pytest.approx(gain * TONE_RMS, rel=0.05)
    with pytest.raises(InputError, match="a.mkv: has no audio track 3; its track indices are 0 to 2"):
        AudioReader(path, 8000, 3)


@pytest.mark.parametrize(("name", "codec"), [("a.aac", "aac"), ("a.flac", "flac"), ("a.ac3", "ac3")])
def test_duration_does_not_depend_on_the_initial_bit_rate(name, codec):
    samples = np.random.default_rng(0).normal(0, 0.1, (1, 6 * 32_000)).astype(np.float32)
    samples[:, : 3 * 32_000] = 0
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 32_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        frame.sample_rate = 32_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with AudioReader(Path(name), 32_000) as audio:
        assert audio.find_end_time() == pytest.approx(6, abs=0.1)
        assert audio.read_window(4, 1).std() > 0.05
