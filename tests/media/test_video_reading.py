"""Decoding video: frame selection, orientation, colour, interlacing and damaged files."""

import json
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorTrc
from hypothesis import given
from hypothesis import strategies as st
from synthetic_data import write_file
from synthetic_videos import find_flash_and_click, write_flash_click_video

from core.clips import Clip
from core.discovery import find_media_files
from core.files import InputError
from data import get_sample_times, load_panels, load_waveforms, read_duration
from media.audio import AudioReader
from media.video import VideoReader

MPEG_CODECS = "mpeg2video", "mp2"


def read_first_image(path):
    with VideoReader(path) as video:
        ((_, image),) = video.iter_images(iter([0.0]), video.size)
    return image


@pytest.fixture(scope="module")
def variable_rate_video(tmp_path_factory):
    """The path of a video with B-frames and a variable frame rate, and its frames as (start, end, image)."""
    path = tmp_path_factory.mktemp("variable_rate") / "a.mp4"
    rng = np.random.default_rng(0)
    texture = rng.integers(256, size=(6, 40, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, width=64, height=48, options={"b_strategy": "0", "bf": "3"})
        for index, timestamp in enumerate(np.cumsum([0, *rng.choice([1, 1, 1, 9], 59)])):
            frame = av.VideoFrame.from_ndarray(texture[:, index : index + 64].copy(), "rgb24")
            frame.pts = int(timestamp)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    with VideoReader(path) as video:
        convert_frame = video.create_converter(video.size, "rgb24")
        frames = [(start, end, convert_frame(frame).to_ndarray().copy()) for start, end, frame in video.iter_frames()]
    return path, frames


@given(st.lists(st.floats(0, 0.999), min_size=1, max_size=4))
def test_frame_skipping_changes_no_image(variable_rate_video, fractions):
    path, frames = variable_rate_video
    times = [fraction * frames[-1][0] for fraction in sorted(fractions)]
    with VideoReader(path) as video:
        for time, (_, image) in zip(times, video.iter_images(iter(times), video.size), strict=True):
            assert np.array_equal(image, next(expected for _, end, expected in frames if time < end - 1e-6))


def test_frames_before_the_requested_time_are_skipped(variable_rate_video):
    path, frames = variable_rate_video
    decoded_frames = []
    with VideoReader(path) as video:
        decode_from = video.decode_from
        video.decode_from = lambda start: (decoded_frames.append(frame) or frame for frame in decode_from(start))
        next(video.iter_images(iter([frames[-1][0]]), video.size))
    assert len(frames) == 60
    assert len(decoded_frames) < 45


@pytest.mark.parametrize(
    ("name", "delay", "codecs"),
    [("a.mp4", 0, ("libx264", "aac")), ("a.mkv", 0.5, ("libx264", "flac")), ("a.ts", 0.3, MPEG_CODECS)],
)
def test_audio_and_video_stay_synchronised(run_cli, checkpoint_directory, name, delay, codecs):
    path = write_flash_click_video(name, delay, codecs=codecs)
    run_cli("infer", path, "--checkpoint", checkpoint_directory / "paper1.pt", "--rate", 1, "--out", ".")
    for video_path in path, Path("a.overlay.mp4"):
        assert find_flash_and_click(video_path) == pytest.approx((1.2, 1.2, 2), abs=0.02)
    clip = Clip("a", path, path)  # training and evaluation seek to the same time
    assert load_panels(clip, [1.21], 2)[0].mean() > 200
    assert (np.abs(load_waveforms(clip, [1.2], 16_000, 0.2)[0]) > 0.3).argmax() == pytest.approx(1600, abs=320)


@pytest.mark.parametrize(
    ("degrees", "mirror", "aspect", "size", "red_pixel"),
    [
        (0, False, 2, (128, 48), (4, 4)),
        (90, False, 1, (48, 64), (-4, 4)),
        (-90, False, 2, (48, 128), (4, -4)),
        (180, False, 1, (64, 48), (-4, -4)),
        (0, True, 1, (64, 48), (4, -4)),
    ],
)
def test_display_matrix_and_sample_aspect_ratio_are_applied(degrees, mirror, aspect, size, red_pixel):
    image = read_first_image(write_flash_click_video("a.mp4", 0, degrees, mirror, aspect))
    assert image.shape[1::-1] == size
    assert image[red_pixel].tolist() == pytest.approx([255, 0, 0], abs=12)


@given(st.floats(0, 1), st.sampled_from([1, 300, 10**6]), st.binary(max_size=8))
def test_damaged_video_is_read_or_raises_input_error(demo_directory, fraction, removed_count, inserted):
    content = (demo_directory / "videos/scav_demo_train_000.mp4").read_bytes()
    offset = int(fraction * len(content))
    path = write_file("a.mp4", content[:offset] + inserted + content[offset + removed_count :])
    clip = Clip("a", path, path)
    try:
        duration = read_duration(clip)
        times = get_sample_times(clip, duration)
        assert np.isfinite(load_waveforms(clip, times, 8000, 3)).all()
        assert load_panels(clip, times, duration)[0].shape == (224, 224, 3)
    except InputError as error:
        assert str(error).startswith("a.mp4: ")


def test_concatenated_transport_streams_play_consecutively():
    path = write_file("joined.ts", write_flash_click_video("a.ts", codecs=MPEG_CODECS).read_bytes() * 3)
    with VideoReader(path) as video, AudioReader(path, 8000) as audio:
        flash_times = [time for time, _, frame in video.iter_frames() if frame.to_ndarray(format="gray").mean() > 200]
        assert len(flash_times) == 3
        assert all(np.abs(audio.read_window(time, 0.06)).max() > 0.3 for time in flash_times)


@pytest.mark.parametrize("tags", [{"color_trc": 9, "color_primaries": 1, "colorspace": 1}, {"colorspace": 3}])
def test_logarithmic_and_reserved_colour_tags_are_ignored(tags):
    image = read_first_image(write_flash_click_video("a.mp4", **tags))
    assert image[4, 4, 0] > 200 > 50 > image[40, 40].max()


def encode_pq(nits):
    """Return the SMPTE ST 2084 signal of a luminance in cd/m²."""
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def test_hdr_pixels_are_tone_mapped_to_bt709():
    bt709_to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = np.array([[1, 1, 1], [1000, 1000, 1000], [100, 0, 0]]) @ bt709_to_bt2020.T  # shadow, highlight, red
    signal = encode_pq(nits)
    luma = signal @ [0.2627, 0.6780, 0.0593]
    codes = [64 + 876 * luma, 512 + 896 * (signal[:, 2] - luma) / 1.8814, 512 + 896 * (signal[:, 0] - luma) / 1.4746]
    planes = np.round(codes).astype(np.uint16)[:, None].repeat(32, 1).repeat(32, 2)
    with av.open("hdr.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25, width=96, height=32, pix_fmt="yuv444p10le")
        frame = av.VideoFrame(96, 32, "yuv444p10le")
        for plane, values in zip(frame.planes, planes, strict=True):
            np.frombuffer(plane, np.uint16).reshape(32, -1)[:, :96] = values
        for target in stream.codec_context, frame:
            target.colorspace = 9  # BT.2020
            target.color_primaries = ColorPrimaries.BT2020
            target.color_trc = ColorTrc.SMPTE2084
        container.mux([*stream.encode(frame), *stream.encode(None)])
    shadow, highlight, red = read_first_image(Path("hdr.mkv"))[16, 16::32].astype(int)
    assert shadow.max() < 30  # 38 without tone mapping
    assert highlight.min() > 200  # 192 without tone mapping
    assert np.ptp(highlight) < 5
    assert red[0] > 120 and red[1:].max() < 45  # (118, 69, 45) without the gamut conversion


def test_interlaced_video_has_no_combing():
    with av.open("a.mpg", "w") as container:
        options = {"flags": "+ilme+ildct", "qmax": "2"}
        stream = container.add_stream("mpeg2video", 25, width=128, height=64, options=options)
        for index in range(6):
            image = np.zeros((64, 128, 3), np.uint8)
            for field in 0, 1:
                image[field::2, 10 * (2 * index + field) :][:, :10] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode(None))
    with VideoReader(Path("a.mpg")) as video:
        images = [frame.to_ndarray(format="gray").astype(int) for *_, frame in video.iter_frames()]
    assert len(images) == 6
    assert np.abs(np.diff(images[3], axis=0)).mean() < 4  # 40 without deinterlacing


def test_packet_loss_is_reported_as_damage(run_cli, checkpoint_directory):
    content = write_flash_click_video("a.ts", codecs=MPEG_CODECS).read_bytes()
    write_file("lossy.ts", content[: len(content) // 376 * 188] + content[len(content) // 282 * 188 :])
    output = run_cli("infer", "a.ts", "lossy.ts", "--checkpoint", checkpoint_directory / "paper1.pt")
    assert "lossy.ts: damaged from" in output
    assert json.loads(Path("scav-out/a.json").read_text())["damage"] is None


def test_directory_scan_reports_skipped_files(capsys):
    write_flash_click_video("a.mp4").rename("camera.xyz")
    write_flash_click_video("match.summary.mp4")
    Path("junk.bin").write_bytes(b"junk")
    assert [path.name for path in find_media_files(Path())] == ["camera.xyz", "match.summary.mp4"]
    assert "Skipped 1 file" in capsys.readouterr().out


def write_transport_stream(size, colour, frame_count=25, audio_times=None, start=0, **options):
    """Return the bytes of a 25 fps transport stream of one `colour`, with 0.2 s of tone at each of `audio_times`."""
    if audio_times is None:
        audio_times = np.arange(0, frame_count / 25, 0.2)
    with av.open("part.ts", "w", options=options) as container:
        video = container.add_stream("libx264", 25, width=size[0], height=size[1], options={"tune": "zerolatency"})
        audio = container.add_stream("aac", 16_000, layout="mono")
        audio_indices = {round(25 * time) for time in audio_times}
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(np.full((size[1], size[0], 3), colour, np.uint8), "rgb24")
            frame.pts = 25 * start + index
            container.mux(video.encode(frame))
            if index in audio_indices:
                rate = audio.codec_context.sample_rate
                tone = av.AudioFrame.from_ndarray(
                    np.sin(np.arange(rate // 5, dtype=np.float32))[None] / 2, "fltp", "mono"
                )
                tone.sample_rate = rate
                tone.time_base = Fraction(1, rate)
                tone.pts = round((start + index / 25) * rate)
                container.mux(audio.encode(tone))
        container.mux([*video.encode(None), *audio.encode(None)])
    return Path("part.ts").read_bytes()


@pytest.mark.parametrize("copy_count", [1, 2])
def test_audio_gap_in_a_transport_stream_is_silence(copy_count):
    audio_times = [*np.arange(0, 2, 0.2), *np.arange(14, 16, 0.2)]
    path = write_file("gap.ts", write_transport_stream((32, 32), 128, 400, audio_times) * copy_count)
    with VideoReader(path) as video, AudioReader(path, 8000) as audio:
        assert video.find_end_time() == pytest.approx(16 * copy_count, abs=0.3)
        assert sum(1 for _ in video.iter_frames()) == 400 * copy_count
        times = [16 * index + time for index in range(copy_count) for time in (1, 3, 13, 15)]
        assert [audio.read_window(time, 0.5).std() > 0.1 for time in times] == [True, False, False, True] * copy_count
        assert video.damage_time is None


def test_concatenation_with_continuous_timestamps_is_not_damage():
    parts = [write_transport_stream((32, 32), 128, start=start) for start in (1, 2, 3)]
    with VideoReader(write_file("a.ts", b"".join(parts))) as video:
        assert sum(1 for _ in video.iter_frames()) == 75
        assert video.damage_time is None


def test_forward_jump_in_all_streams_is_removed():
    path = write_file("a.ts", write_transport_stream((32, 32), 0) + write_transport_stream((32, 32), 255, start=100))
    with VideoReader(path) as video, AudioReader(path, 8000) as audio:
        assert (video.find_end_time(), audio.find_end_time()) == pytest.approx((2, 2), abs=0.3)


@pytest.mark.parametrize(("pixel_format", "size"), [("rgb24", (48, 96)), ("rgb24", (25, 49)), ("yuv420p", (48, 96))])
def test_frames_of_another_aspect_ratio_are_letterboxed(pixel_format, size):
    content = write_transport_stream((48, 96), 255) + write_transport_stream((96, 48), 255, start=1)
    with VideoReader(write_file("a.ts", content)) as video:
        assert video.size == (48, 96)
        convert_frame = video.create_converter(size, pixel_format, fast=True)
        masks = [convert_frame(frame).to_ndarray(format="gray") > 128 for *_, frame in video.iter_frames()]
    assert {mask.shape for mask in masks} == {size[::-1]}
    assert masks[0].all()
    assert masks[-1].mean() == pytest.approx(1 / 4, abs=0.03)
    assert masks[-1][size[1] // 2].mean() > 0.95


@pytest.mark.parametrize("frame_count", [25, 500], ids=["within the probed part", "after the probed part"])
def test_change_of_stream_ids_is_reported_as_damage(frame_count):
    first = write_transport_stream((32, 32), 0, frame_count)
    second = write_transport_stream((32, 32), 255, frame_count, mpegts_start_pid="512", mpegts_pmt_start_pid="4352")
    for content, expected in (first, None), (first + second, pytest.approx(frame_count / 25, abs=0.3)):
        with VideoReader(write_file(f"{len(content)}.ts", content)) as video:
            assert sum(1 for _ in video.iter_frames()) == frame_count
            assert video.damage_time == expected


def test_container_crop_is_applied():
    content = write_flash_click_video("a.mov").read_bytes()
    # Insert a centred clean aperture of 48×32 pixels into the video sample entry.
    aperture = struct.pack(">I4s8i", 40, b"clap", 48, 1, 32, 1, 0, 1, 0, 1)
    offset = content.rindex(b"avcC") - 4
    edited = bytearray(content[:offset] + aperture + content[offset:])
    for name in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":  # the boxes that contain it
        position = content.rindex(name, 0, offset) - 4
        struct.pack_into(">I", edited, position, struct.unpack_from(">I", content, position)[0] + len(aperture))
    image = read_first_image(write_file("cropped.mov", bytes(edited)))
    assert image.shape == (32, 48, 3)
    assert (image[..., 0] > 128).sum() == pytest.approx(8 * 8, abs=8)  # of the 16×16 red corner


@pytest.mark.parametrize(
    ("name", "codecs"), [("a.ts", MPEG_CODECS), ("a.mkv", ("libx264", "flac")), ("a.avi", ("mpeg4", "pcm_s16le"))]
)
def test_corrupt_bytes_raise_only_input_error(name, codecs):
    content = np.frombuffer(write_flash_click_video(name, codecs=codecs).read_bytes(), np.uint8)
    rng = np.random.default_rng(0)
    for index in range(25):
        corrupt = content.copy()
        corrupt[rng.integers(min(len(content), 8000), size=30)] = rng.integers(256, size=30)
        path = write_file(f"{index}{name}", corrupt.tobytes())
        try:
            with VideoReader(path) as video, AudioReader(path, 8000) as audio:
                assert all(image.shape == (24, 32, 3) for _, image in video.iter_images(iter([0, 1, 1.9]), (32, 24)))
                assert np.isfinite(audio.read_window(1, 3)).all()
        except InputError as error:
            assert path.name in str(error)
