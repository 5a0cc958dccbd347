"""Decoding, encoding, drawing and fingerprinting of images, video and audio. This package imports no model."""

PANEL_SIZE = 224  # side of a panel, and short side of a model's input image, in pixels
AUDIO_SECONDS = 3.0  # duration of the audio window that is centred on a frame
MODEL_FPS = 25  # frame rate at which a model reads video
FRAMES_PER_TIMESTEP = 5  # frames between two predictions
MAX_OUTPUT_RATE = 120  # result frames per second
MAX_SOURCES = 4
SILENCE_RMS = 5e-4  # -66 dBFS

Size = tuple[int, int]  # width, height
