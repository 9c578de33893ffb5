"""Tokenizers of each family with a few words, and a text model that is simple enough to compute in NumPy."""

import json

import numpy as np

from models.printer import WeightWriter
from tests.programs import normal, program, stored, write_program

WORDS = ["ada", "love", "##lace", "in", "paris", "new", "york", "the", "cat", ".", "=", "good", "is", "a"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS]
WIDTH = 16
TABLE, PLACES, TYPES = normal(len(PIECES), WIDTH), normal(17, WIDTH), normal(2, WIDTH)


def write_word_list(folder, pieces=PIECES, **settings):
    """A BERT tokenizer, and JSON files by their names."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_sentence_piece(folder, pieces):
    """As XLM-R's, whose first ids are those of <s>, <pad>, </s> and <unk>."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.Unigram([(x, -1.0) for x in ("<s>", "<pad>", "</s>", "<unk>", *pieces)], 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))


def ids_of(*pieces):
    return [PIECES.index(piece) for piece in ("[CLS]", *pieces, "[SEP]")]


def write_model(folder, inputs, outputs, *lines, **tables):
    """As `program`, with each of the `tables` as a constant."""
    weights, constants = WeightWriter(), ""
    for name, table in tables.items():
        value = stored(weights, table.astype(np.float32), "fp32")
        constants += f"tensor<fp32, {list(table.shape)}> {name} = const()[val = {value}];\n"
    return write_program(
        folder, program(inputs, outputs, *lines).replace(")  {\n", ")  {\n" + constants, 1), weights
    )


def write_encoder(
    folder, names, batch=1, length=8, ids_type="int32", mask_is_inverted=False, output="tokens"
):
    """Adds the mean of a text's vectors to each of them. `names` are for ids, mask, types and positions."""
    ids, mask, types, positions = names
    size, tokens = f"{batch}, {length}", f"[{batch}, {length}, {WIDTH}]"
    return write_model(
        folder,
        f"{mask}[{size}], {types}:int32[{size}], {ids}:{ids_type}[{size}], {positions}:int32[{size}]",
        output,
        f"whole:int32[{size}] = cast(x={ids}, dtype='int32')",
        f"words{tokens} = gather(x=table, indices=whole, axis=0)",
        f"kinds{tokens} = gather(x=type_table, indices={types}, axis=0)",
        f"places{tokens} = gather(x=place_table, indices={positions}, axis=0)",
        f"partly{tokens} = add(x=words, y=kinds)",
        f"embedded{tokens} = add(x=partly, y=places)",
        f"kept[{size}] = " + (f"sub(x=1.0, y={mask})" if mask_is_inverted else f"identity(x={mask})"),
        f"row[{batch}, 1, {length}] = expand_dims(x=kept, axes=[1])",
        f"total[{batch}, 1, {WIDTH}] = matmul(x=row, y=embedded)",
        f"count[{batch}, 1, 1] = reduce_sum(x=row, axes=[2], keep_dims=true)",
        f"mean[{batch}, 1, {WIDTH}] = real_div(x=total, y=count)",
        f"{output}{tokens} = add(x=embedded, y=mean)",
        table=TABLE,
        type_table=TYPES,
        place_table=PLACES,
    )


def encoded(ids, first_position=0):
    embedded = TABLE[ids] + TYPES[0] + PLACES[first_position : first_position + len(ids)]
    return embedded + embedded.mean(0)


def write_tagger(folder, tags_by_id, count, length=8):
    """Gives each token the tag of its id, with a logit of 5 against zeros."""
    return write_model(
        folder,
        f"input_ids:int32[1, {length}]",
        "logits",
        f"logits[1, {length}, {count}] = gather(x=table, indices=input_ids, axis=0)",
        table=5 * np.eye(count)[tags_by_id],
    )
