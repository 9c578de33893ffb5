"""Whole jobs, such as embedding a sentence, built on the public methods of `Session`."""
