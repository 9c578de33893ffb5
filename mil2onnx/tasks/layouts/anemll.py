"""ANEMLL's folders: an embedding, chunks of layers and a head, or one "monolithic" model for all three."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.tasks.chat.ports import Role
from mil2onnx.tasks.layouts.language_model import HEAD, LanguageModel, is_whole_decoder, takes
from mil2onnx.tasks.parts import Part, PartsFolder

_META = "meta.yaml"
# All chunks have the same ports, so only their names give their order.
_CHUNK_NUMBER = re.compile(r"_?chunk_?(\d{1,4})_?of_?(\d{1,4})", re.IGNORECASE)
_MOST_CHUNKS = 9999
_SUFFIX = re.compile(r"\.(mlmodelc|mlpackage)$")


class Anemll(LanguageModel):
    name = "ANEMLL"
    configuration = (_META,)

    @classmethod
    def find_parts(cls, folder: PartsFolder) -> Mapping[str, Part] | None:
        whole = [part for part in folder.parts if is_whole_decoder(part)]
        if whole and isinstance(named := _parameters(folder).get("monolithic_model"), str):
            return next(({"decoder": part} for part in _chosen(whole, named)), None)
        # The embedding and the head have one input and no state.
        ends = [part for part in folder.parts if len(part.inputs) == 1 and not part.interface.states]
        chunks = [part for part in folder.parts if takes(part, Role.HIDDEN) and part.interface.states]
        if not chunks:
            return None
        parameters = _parameters(folder)
        embedding = _chosen([part for part in ends if takes(part, Role.TOKENS)], parameters.get("embeddings"))
        head = _chosen([part for part in ends if takes(part, Role.HIDDEN)], parameters.get("lm_head"))
        # A conversion's folder still has each function of a chunk as a model of its own.
        chunks = _chosen(
            [part for part in chunks if "infer" in part.interfaces] or chunks, parameters.get("ffn")
        )
        if not (embedding and chunks and head):
            return None
        numbered = {f"chunk {_place(part)[0]}": part for part in sorted(chunks, key=_place)}
        return {"embedding": embedding[0], **numbered, HEAD: head[0]}

    def require_whole(self) -> None:
        places = [_place(part) for role, part in self.parts.items() if role.startswith("chunk")]
        count = max((count for _, count in places), default=0)
        if places and isinstance(stated := _parameters(self.folder).get("num_chunks"), int):
            count = max(count, min(stated, _MOST_CHUNKS))
        if missing := [number for number in range(1, count + 1) if (number, count) not in places]:
            raise Mil2OnnxError(f"{self.folder.path} lacks chunk {listing(missing)} of {count}")

    @property
    def slice_sizes(self) -> Sequence[int]:
        words = _parameters(self.folder).get("lm_head_chunk_sizes") or []
        if not isinstance(words, list):
            words = re.findall(r"\w+", words) if isinstance(words, str) else [words]
        if not all(isinstance(word, int | str) and re.fullmatch("[0-9]{1,6}", str(word)) for word in words):
            raise Mil2OnnxError(f"lm_head_chunk_sizes in {self.folder.path / _META} is not a list of sizes")
        return list(map(int, words))


def _place(chunk: Part) -> tuple[int, int]:
    """Which chunk it is, and of how many."""
    found = _CHUNK_NUMBER.search(chunk.name)
    return (int(found[1]), int(found[2])) if found else (1, 1)


def _family(name: str) -> str:
    """What the names of a model's chunks share, and its other variants' do not."""
    return _CHUNK_NUMBER.sub("", _SUFFIX.sub("", PurePosixPath(name).name))


def _chosen(parts: list[Part], named: object) -> list[Part]:
    """The variant that the configuration names, or else the only one."""
    variants = defaultdict(list)
    for part in parts:
        variants[_family(part.name)].append(part)
    if isinstance(named, str) and _family(named) in variants:
        return variants[_family(named)]
    return parts if len(variants) == 1 else []


def _parameters(folder: PartsFolder) -> Mapping[str, Any]:
    if not folder.has_file(_META):
        return {}
    import yaml

    try:
        return dict(yaml.safe_load(folder.read(_META))["model_info"]["parameters"])
    except (LookupError, TypeError):
        return {}  # It is another program's.
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        reason = printable(" ".join(str(error).split())[:200])
        raise Mil2OnnxError(f"{folder.path / _META} is not valid YAML: {reason}") from None
