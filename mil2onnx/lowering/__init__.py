"""Walks a model and its stages, and calls each op's lowering to build one graph."""
