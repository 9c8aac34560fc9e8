"""Bytes in files: where chunks lie, undoing their codecs, and scratch files."""
