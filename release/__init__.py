"""The input and the weight files of the authors' release, for the `official` recipe."""
