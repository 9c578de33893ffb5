"""A Core ML model as data: types, operations, functions and the description around them."""
