"""The kinds of input. The first that recognises a value loads it."""

from mil2onnx.media import array_inputs, photo_inputs, recording_inputs

KINDS = (
    photo_inputs.KIND,
    photo_inputs.VIDEO_KIND,
    recording_inputs.KIND,
    array_inputs.KIND,
)
