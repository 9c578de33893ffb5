"""The classic model types, each one op that reads its parameters from Apple's message.

They compute in doubles, as Core ML does. The trees, linear models, support vector machines and scalers of
`ai.onnx.ml` give floats, so these are written with standard ops.
"""

from . import categories, linear, neighbours, recommender, support_vectors, transformers, trees

__all__ = ["categories", "linear", "neighbours", "recommender", "support_vectors", "transformers", "trees"]
