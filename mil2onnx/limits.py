"""What a model or an input may ask of us. Each is well above real ones, and the manual lists them."""

MIB = 1 << 20
GIB = 1 << 30

NESTING = 32
LOOP_NESTING = 4  # In a NeuralNetwork, where the body of each loop is lowered up to three times.
RANK = 16
DIMENSION = (1 << 31) - 1
TEXT_BYTES = 256 * MIB
JSON_BYTES = 64 * MIB
TREE_TABLE_BYTES = 64 * MIB
PROTOBUF_BYTES = GIB
ZIP_ENTRIES = 10_000
ZIP_BYTES = 128 * GIB
ZIP_RATIO = 200
ZIP_BYTES_AT_ANY_RATIO = 64 * MIB
TENSOR_BYTES = 64 * GIB
GENERATED_TENSOR_BYTES = 4 * GIB
GENERATED_TOTAL_BYTES = 16 * GIB
SYNTHETIC_TENSOR_BYTES = 4 * GIB
SYNTHETIC_TOTAL_BYTES = 16 * GIB
FRAMES_BYTES = 4 * GIB  # The outputs of all the frames of a recording or a video, where they are kept.
RANDOM_INPUT_BYTES = GIB
PHOTO_PIXELS = 400_000_000  # Twice what the largest phone cameras take.
RECORDING_BYTES = 4 * GIB
TEXT_CHARACTERS = 2_000_000  # Of one text for a tokenizer.
SAMPLE_RATE = 768_000
PIPED_BYTES = GIB
STATE_BYTES = 16 * GIB
ONNX_FILE_WEIGHTS = 2 * GIB - 64 * MIB  # What protobuf allows, less room for the nodes.
INLINE_TENSOR = 1024  # Up to this a tensor stays in the model, where the checker and the runtime need shapes.
TEMPLATE_SECONDS = 5
TEMPLATE_BYTES = 512 * MIB
TEMPLATE_ADDED_CHARACTERS = 1_000_000  # Beyond those of the messages.
DICTIONARY_KEYS = 1 << 23  # Of all the dictionaries that the stages of a model take and give.
PINNED_SHAPES = 8  # The most sets of input shapes that a flexible model is converted for.


def size_text(count: float) -> str:
    """A byte count as people read it."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def excess(count: float, limit: float) -> str:
    return f"{size_text(count)}, over the limit of {size_text(limit)}"
