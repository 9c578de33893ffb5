"""Small models that give back what goes in, to see how a file was read."""

import json

from mil2onnx import Session
from tests.programs import program, write_program


def echo(folder, shape, dtype="fp32"):
    """y = x, where the shape is written as in "1, ?"."""
    return write_program(folder, program(f"x[{shape}]", "y", f"y[{shape}] = identity(x = x)", dtype=dtype))


def echo_session(folder, shape, dtype="fp32", **settings):
    return Session(echo(folder, shape, dtype), "cpu", **settings)


def with_images(source, height, width, **spaces):
    """Declares x or y, or both, to be an image in that colour space."""
    size = {"type": "Image", "width": str(width), "height": str(height)}
    ports = {name: [{"name": name, "colorspace": space, **size}] for name, space in spaces.items()}
    schemas = {"inputSchema": ports.get("x", []), "outputSchema": ports.get("y", [])}
    (source / "metadata.json").write_text(json.dumps([schemas]))
    return source


def mirror(folder, space, height=2, width=3):
    """A model that returns the image that it is given."""
    shape = f"1, {3 if space in ('RGB', 'BGR') else 1}, {height}, {width}"
    source = echo(folder, shape, "fp16" if space == "Grayscale16Half" else "fp32")
    return with_images(source, height, width, x=space, y=space)


def with_metadata(source, **entries):
    """Gives the model user metadata."""
    path = source / "metadata.json"
    (content,) = json.loads(path.read_text()) if path.exists() else [{}]
    content["userDefinedMetadata"] = {key: str(value) for key, value in entries.items()}
    path.write_text(json.dumps([content]))
    return source
