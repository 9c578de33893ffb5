"""Seeds and mutations for fuzzing the NeuralNetwork reader.

Flipped bytes seldom leave a protobuf readable, so a mutation changes the value of a field instead.
"""

import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers import schema

_INTEGERS = (0, 1, 2, 3, 5, -1, -2, -6, 1000, 2**31 - 1, 2**31, 2**63 - 1, -(2**63), 2**64 - 1)
_FLOATS = (0.0, 1.0, -1.0, 0.5, 1e-30, 3e9, 1e30, float("inf"), float("nan"))


def tested_networks() -> list[bytes]:
    """The models that the tests of layers convert."""
    import pytest

    from tests import networks

    with mock.patch.object(networks, "saved", wraps=networks.saved) as saved:
        pytest.main(["-q", str(Path(__file__).parents[1] / "tests/layers")])
    return [call.args[0].SerializeToString() for call in saved.call_args_list]


def _messages(message: Any) -> Iterator[Any]:
    yield message
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)


def _value(field: Any, names: list[str], rng: random.Random) -> Any:
    if field.enum_type:
        return rng.randrange(len(field.enum_type.values) + 1)
    choices = {
        field.TYPE_BOOL: (False, True),
        field.TYPE_FLOAT: _FLOATS,
        field.TYPE_DOUBLE: _FLOATS,
        field.TYPE_STRING: names,
        field.TYPE_BYTES: (b"", b"\1", bytes(range(6))),
    }
    return rng.choice(choices.get(field.type, _INTEGERS))


def _change(message: Any, field: Any, names: list[str], rng: random.Random) -> None:
    held = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif hasattr(held, "SetInParent"):
        held.SetInParent()
    elif not hasattr(held, "append"):
        setattr(message, field.name, _value(field, names, rng))
    elif held and rng.random() < 0.3:
        del held[rng.randrange(len(held))]
    elif field.message_type:
        held.add()
    elif held and rng.random() < 0.7:
        held[rng.randrange(len(held))] = _value(field, names, rng)
    else:
        held.append(_value(field, names, rng))


def change_fields(data: bytes, longest: int, seed: int) -> bytes:
    """The model with a few fields set, cleared, lengthened or shortened."""
    rng = random.Random(seed)
    try:
        model = schema.parse("Model", data, "")
    except Mil2OnnxError:
        return data
    for _ in range(rng.randint(1, 3)):
        messages = [message for message in _messages(model) if message.DESCRIPTOR.fields]
        layers = [message for message in messages if message.DESCRIPTOR.name == "NeuralNetworkLayer"]
        names = ["", *(name for layer in layers for name in (*layer.input, *layer.output))]
        parameters = [each for each in messages if each.DESCRIPTOR.name.endswith("Params")]
        message = rng.choice(parameters if parameters and rng.random() < 0.5 else messages)
        # A layer has so many types that its other fields would hardly ever be chosen.
        fields = message.DESCRIPTOR.fields
        plain = [field for field in fields if not field.containing_oneof]
        field = rng.choice(plain if plain and rng.random() < 0.7 else list(fields))
        with suppress(ValueError, AttributeError):  # A number that the field cannot hold, or a map.
            _change(message, field, names, rng)
    return bytes(model.SerializeToString()[:longest])
