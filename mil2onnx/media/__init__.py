"""Turns users' files into a model's inputs, and its outputs into files."""
