"""Handles files safely: their names, their replacement, and folders that several runs use."""
