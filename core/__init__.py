"""The `Model` base class, backbones, devices, errors, files, id lists and clip identity."""

VERSION = "0.4.0"
