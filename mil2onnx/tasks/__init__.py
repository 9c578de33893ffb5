"""Whole jobs, such as embedding, transcribing and chat, on `Session`'s public methods."""
