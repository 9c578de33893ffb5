"""Reads the files that hold a model's inputs. Nothing here knows of a model."""
