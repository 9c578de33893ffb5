"""`TextEncoder`: a model that takes sentences, and gives their embeddings, labels or entities."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from mil2onnx import limits
from mil2onnx.arguments import ArgumentError, checked, require_kind
from mil2onnx.closing import Closable
from mil2onnx.errors import Mil2OnnxError, counted, listing, printable, warn
from mil2onnx.keywords import TextKeywords
from mil2onnx.media.predictions import Label
from mil2onnx.mil.types import Array
from mil2onnx.options import Progress, TextOptions
from mil2onnx.sources import hub
from mil2onnx.stopping import stop_if_asked
from mil2onnx.tasks.text.entities import Entity, find_entities
from mil2onnx.tasks.text.inputs import TextInputs, find_roles, ports_for
from mil2onnx.tasks.text.opening import open_session
from mil2onnx.tasks.text.outputs import Kind, find_activation, find_reading
from mil2onnx.tasks.text.windows import Tokens
from mil2onnx.tasks.tokenizers import find_tokenizer

if TYPE_CHECKING:
    from mil2onnx.runnable import OnnxModel
    from mil2onnx.sources.coremltools_objects import ModelSource

# So many texts are read at a time, to find those of one length among them.
_MOST_GROUP_TEXTS, _MOST_GROUP_CHARACTERS = 1024, 200_000
_SAMPLE_TEXTS = ("This is very good.", "No, I hate it!", "Maria flew to Paris on 3 May.", "a")
_MOST_NAMED_CUTS = 5
_MOST_LEAK = 1e-4  # Of padding into a result, as a share of its largest value.


@dataclass(frozen=True, kw_only=True)
class TextResult:
    """What a model gives for one text. Of the first three, two are None."""

    embedding: Array | None = None
    labels: list[Label] | None = None  # All of them, best first.
    entities: list[Entity] | None = None
    is_cut: bool = False  # The text was too long, and only its start was read.


class TextEncoder(Closable):
    """Runs an embedding model, a text classifier or a tagger on strings. It takes `Session`'s options.

    `inputs` has the values of any inputs that do not come from the text.
    """

    @checked
    def __init__(
        self,
        model: "ModelSource | OnnxModel",
        ep: str = "auto",
        *,
        inputs: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        **options: Unpack[TextKeywords],
    ) -> None:
        chosen, self._given = TextOptions.from_keywords(options), dict(inputs or {})
        own = ("tokenizer", *(name for name, _, _ in TextOptions.rows()))
        keywords = {name: value for name, value in options.items() if name not in own}
        self.session = open_session(model, ep, progress, keywords, may_reshape=not self._given)
        try:
            interface = self.session.interface
            roles = find_roles(interface, self._given)
            self._tokenizer = find_tokenizer(
                options.get("tokenizer"),
                self.session.paths[0],
                interface.user_metadata,
                rows=ports_for(roles, "ids")[0].table_rows,
                hub_name=hub.repository_of(model) if isinstance(model, str) else None,
            )
            files, self._inputs = self._tokenizer.files, TextInputs.of(roles, self._tokenizer)
            self._reading = find_reading(interface, self._inputs.sizes, files, chosen.pool, chosen.labels)
            self._inputs = self._with_working_mask()
            if self.kind != "embedding":
                samples = dict(self._outputs([self._tokens(text).start().ids for text in _SAMPLE_TEXTS]))
                self._activation = find_activation(self._reading, list(samples.values()), files)
        except BaseException:
            self.session.close()
            raise

    def close(self) -> None:
        self.session.close()

    @property
    def kind(self) -> Kind:
        """Which field of a `TextResult` this model fills: "embedding", "labels" or "entities"."""
        return self._reading.kind

    @property
    def paths(self) -> list[Path]:
        """The files and folders that make up the model and its tokenizer."""
        return [*self.session.paths, *self._tokenizer.files.paths]

    @checked
    def run(self, text: str) -> TextResult:
        """The result for one text."""
        (result,) = self.run_many([text])
        return result

    def embed(self, texts: Iterable[str]) -> Array:
        """The embeddings of texts, as `[texts, width]`."""
        if self.kind != "embedding":
            raise Mil2OnnxError(f"this model gives {self.kind}, and no embedding")
        rows = [result.embedding for result in self.run_many(texts)]
        return np.array(rows) if rows else self.embed([""])[:0]

    def run_many(self, texts: Iterable[str]) -> Iterator[TextResult]:
        """A result for each text, in order, as the iterator is read. At its end, it warns of any cut text."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise ArgumentError("texts must be a list of strings, or another iterable of them")
        return self._reporting_cuts(result for group in _groups(texts) for result in self._run_group(group))

    def _reporting_cuts(self, results: Iterable[TextResult]) -> Iterator[TextResult]:
        count, cuts, first_cuts = 0, 0, []
        for count, result in enumerate(results, 1):
            cuts += result.is_cut
            if result.is_cut and cuts <= _MOST_NAMED_CUTS:
                first_cuts.append(count)
            yield result
        if cuts:
            more = f" and {cuts - len(first_cuts):,} more" if cuts > len(first_cuts) else ""
            which = "the text" if count == 1 else f"text {listing(first_cuts)}{more} of {count:,}"
            warn(f"the model reads {counted(self._inputs.sizes.longest, 'token')}, which cut {which} short")

    def _tokens(self, text: str) -> Tokens:
        return Tokens(self._tokenizer.encoding(text), self._inputs.sizes.longest)

    def _run_group(self, texts: Sequence[str]) -> Iterator[TextResult]:
        tokens = list(map(self._tokens, texts))
        if self.kind == "entities":
            yield from self._tag(texts, tokens)
            return
        results = {}
        for index, values in self._outputs([each.start().ids for each in tokens]):
            is_cut = not tokens[index].fits
            if self.kind == "embedding":
                results[index] = TextResult(embedding=self._reading.embedding(values), is_cut=is_cut)
            else:
                results[index] = TextResult(labels=self._ranked(values), is_cut=is_cut)
        yield from (results[index] for index in range(len(texts)))

    def _ranked(self, scores: Array) -> list[Label]:
        scores, names = self._activation(scores), self._reading.labels or range(len(scores))
        return [Label(names[index], float(scores[index])) for index in np.argsort(-scores, kind="stable")]

    def _tag(self, texts: Sequence[str], tokens: Sequence[Tokens]) -> Iterator[TextResult]:
        windows = [each.windows() for each in tokens]
        scores = dict(self._outputs([window.ids for own in windows for window in own]))
        in_order = (scores[index] for index in range(len(scores)))
        for text, each, own in zip(texts, tokens, windows):
            joined = self._activation(np.concatenate([next(in_order)[window.kept] for window in own]))
            yield TextResult(entities=find_entities(text, each, joined, self._reading.labels))

    def _outputs(self, texts: Sequence[list[int]]) -> Iterator[tuple[int, Array]]:
        """The index and the output of each text, in any order.

        A call has only texts that would have one length by themselves, so no text changes another's result.
        """
        sizes, by_length = self._inputs.sizes, defaultdict(list)
        texts = [ids or [self._inputs.padding_id] for ids in texts]  # Some tokenizers give "" no token.
        for index, ids in enumerate(texts):
            by_length[sizes.length_for(len(ids))].append(index)
        for length, waiting in by_length.items():
            while waiting:
                rows = sizes.batch_for(length, len(waiting))
                batch, waiting = waiting[:rows], waiting[rows:]
                filled = [texts[index] for index in batch + batch[-1:] * (rows - len(batch))]
                found = self._call(self._inputs, filled, length)
                if any(np.isnan(values).any() for values in found):
                    warn("the model gives NaN for some texts, so their results mean nothing")
                yield from zip(batch, found)

    def _call(self, inputs: TextInputs, texts: Sequence[list[int]], length: int) -> list[Array]:
        stop_if_asked()
        arrays, output = self.session.run(self._given | inputs.feeds(texts, length)), self._reading.output
        return [output.of_text(arrays, row, inputs.places(len(ids), length)) for row, ids in enumerate(texts)]

    def _with_working_mask(self) -> TextInputs:
        """Tries each meaning of an unusual mask. With the right one, the padding changes no result."""
        if not (readings := self._inputs.readings_of_the_mask()):
            return self._inputs
        sizes = self._inputs.sizes
        ids = self._tokens(_SAMPLE_TEXTS[0]).start().ids[: sizes.longest - 1]
        length = sizes.length_for(min(2 * len(ids), sizes.longest))
        texts = [ids] * sizes.batch_for(length, 1)
        for inputs in readings:
            padded_otherwise = replace(inputs, padding_id=max(ids))
            first, second = (self._call(each, texts, length)[0] for each in (inputs, padded_otherwise))
            if np.abs(first - second).max() <= _MOST_LEAK * np.abs(first).max():
                return inputs
        name = printable(ports_for(self._inputs.roles, "mask")[0].name)
        raise Mil2OnnxError(
            f"cannot tell what a text gives '{name}', as it hides no padding: give it in `inputs`"
        )


def _groups(texts: Iterable[str]) -> Iterator[list[str]]:
    group: list[str] = []
    characters = 0
    for text in texts:
        require_kind("a text", text, str)
        if len(text) > limits.TEXT_CHARACTERS:
            raise Mil2OnnxError(f"a text has over {limits.TEXT_CHARACTERS:,} characters: split it")
        group.append(text)
        characters += len(text)
        if len(group) == _MOST_GROUP_TEXTS or characters >= _MOST_GROUP_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group
