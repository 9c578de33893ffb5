"""Lets users check a conversion: its numbers, its speed, and where its nodes run."""
