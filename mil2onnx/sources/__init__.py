"""Finds and opens what the user named: a path, an archive, a hub address or a coremltools object."""
