"""Runs an ONNX graph in NumPy, so that a reference shares no kernel with ONNX Runtime.

Each node is computed in fp64 and rounded once, to its own type. So an overflow, a cast and a tree's threshold
act as the program has them, and no error builds up within a sum or comes from an approximated function.
"""
