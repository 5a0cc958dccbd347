"""Synthetic video files for tests."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from media.audio import AudioReader
from media.video import VideoReader


def write_flash_click_video(name, delay=0.0, degrees=0, mirror=False, aspect=1, codecs=("libx264", "aac"), **tags):
    """Write 2 s at 25 fps with a red top left corner, and a flash and a click at 1.2 s. Return the path.

    The audio stream starts `delay` seconds late. `degrees` and `mirror` set the display matrix, `aspect` the sample
    aspect ratio, and `tags` attributes of the video encoder.
    """
    with av.open(name, "w") as container:
        video = container.add_stream(codecs[0], 25, width=64, height=48, pix_fmt="yuv420p")
        video.codec_context.sample_aspect_ratio = Fraction(aspect)
        for tag, value in tags.items():
            setattr(video.codec_context, tag, value)
        if degrees or mirror:
            video.set_display_rotation(degrees, hflip=mirror)
        audio = container.add_stream(codecs[1], 32_000, layout="stereo")
        for index in range(50):
            image = np.full((48, 64, 3), 255 if index == 30 else 0, np.uint8)
            image[:16, :16] = 255, 0, 0
            container.mux(video.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        samples = np.zeros((2, round((2 - delay) * 32_000)), np.float32)
        samples[:, round((1.2 - delay) * 32_000) :][:, :64] = 0.8
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
        frame.sample_rate = 32_000
        frame.time_base = Fraction(1, 32_000)
        frame.pts = round(delay * 32_000)
        container.mux([*audio.encode(frame), *audio.encode(None), *video.encode(None)])
    return Path(name)


def find_flash_and_click(path):
    """Return the times of the brightest frame, of the first loud sample and of the video's end, in seconds."""
    with VideoReader(path) as video, AudioReader(path, 16_000) as audio:
        flash_time, _, _ = max(video.iter_frames(), key=lambda timed: timed[2].to_ndarray(format="gray").mean())
        click_time = (np.abs(audio.read_samples(0, 40_000)[0]) > 0.3).argmax() / 16_000
        return flash_time, click_time, video.display_end_time
