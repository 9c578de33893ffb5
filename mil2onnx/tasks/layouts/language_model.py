"""What the layouts that `chat` runs have in common."""

from collections.abc import Sequence

from mil2onnx.options import PathLike
from mil2onnx.tasks.chat.ports import Role, role_of
from mil2onnx.tasks.chat.scores import gives_only_best, logit_ports
from mil2onnx.tasks.layouts.layout import Layout
from mil2onnx.tasks.parts import Part
from mil2onnx.tasks.tokenizers import Tokenizer, find_tokenizer

HEAD = "head"


class LanguageModel(Layout):
    """A language model's parts, in the order in which they run. The role `HEAD` gives the logits."""

    task = "chat"

    def require_whole(self) -> None:
        """Refuses a folder that lacks a part. Such a folder can still be inspected and converted."""

    @property
    def slice_sizes(self) -> Sequence[int]:
        """How the vocabulary is cut up among the logits, if the folder says."""
        return ()

    def tokenizer(self, named: PathLike | None) -> Tokenizer:
        first = next(iter(self.parts.values()))
        return find_tokenizer(named, first.path, first.interface.user_metadata)

    def companions(self, tokenizer: PathLike | None) -> dict[str, bytes]:
        return {**super().companions(tokenizer), **self.tokenizer(tokenizer).files.files}


def takes(part: Part, role: Role) -> bool:
    return role in map(role_of, part.interface.inputs)


def is_whole_decoder(part: Part) -> bool:
    """Whether it takes tokens, keeps a state, and scores the next token."""
    faces = part.interfaces.values()
    gives_scores = any(logit_ports(each) or gives_only_best(each) for each in faces)
    return takes(part, Role.TOKENS) and bool(part.interface.states) and gives_scores
