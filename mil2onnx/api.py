"""The public functions. Each imports what it needs when it is called, so that a small job starts quickly."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from io import IOBase
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from mil2onnx.arguments import checked
from mil2onnx.errors import system_errors, warn
from mil2onnx.keywords import ChatKeywords, ConvertKeywords, EvaluationKeywords, SessionKeywords, TextKeywords
from mil2onnx.options import ALL_TARGETS, InputOptions, Options, PathLike, Progress, no_progress
from mil2onnx.sources.coremltools_objects import ModelSource, on_disk
from mil2onnx.spelling import choice_of

if TYPE_CHECKING:
    import onnx_ir

    from mil2onnx.evaluation.benchmarking import Benchmark
    from mil2onnx.evaluation.inspection import Inspection
    from mil2onnx.evaluation.many import Outcome
    from mil2onnx.evaluation.verification import Verification
    from mil2onnx.output.publishing import Report
    from mil2onnx.runnable import OnnxModel
    from mil2onnx.runtime.providers import ProviderSummary
    from mil2onnx.selftesting import SelfTest
    from mil2onnx.targets import RuleSummary
    from mil2onnx.tasks.chat.conversation import Reply
    from mil2onnx.tasks.speech.job import Transcribed
    from mil2onnx.tasks.speech.transcript import Segment


@checked
def convert(
    source: ModelSource,
    output: PathLike | None = None,
    *,
    all_functions: bool = False,
    verify: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ConvertKeywords],
) -> "Report":
    """Converts a Core ML model to a checked ONNX file.

    With `verify`, nothing is written unless the file's numbers pass, and a `VerificationError` says why not.
    """
    from mil2onnx.evaluation import converting
    from mil2onnx.sources.opening import open_model
    from mil2onnx.tasks.whole_models import with_own_files

    chosen = Options.for_converting(options, all_functions=all_functions)
    if verify:
        from mil2onnx.evaluation.verification import convert_verified

        return with_own_files(convert_verified(source, chosen, output, progress or no_progress), source)
    with system_errors(), open_model(on_disk(source), chosen) as opened:
        return with_own_files(converting.convert(opened, chosen, output, progress or no_progress), source)


@checked
def convert_many(
    sources: Sequence[PathLike] | PathLike,
    output: PathLike | None = None,
    *,
    all_functions: bool = False,
    verify: bool = False,
    progress: Progress | None = None,
    **options: Unpack[ConvertKeywords],
) -> "Iterator[Outcome[Report]]":
    """Converts each model that the sources hold into the folder `output`, as the iterator is read.

    The parts of one model are written with their tokenizer and their configuration.
    """
    from mil2onnx.evaluation import many
    from mil2onnx.tasks.whole_models import FolderConversion, layout_of_parts

    chosen = Options.for_converting(options, all_functions=all_functions)
    members = many.members(sources, chosen)
    paths = many.outputs_in(Path(output or "."), members, chosen)
    how: dict[str, Any] = {"all_functions": all_functions, "verify": verify, "progress": progress, **options}
    if FolderConversion.applies(chosen) and (layout := layout_of_parts(sources)):
        whole = FolderConversion(layout, output, list(paths.values()), how)
        return many.in_turn(members, lambda member: whole.convert(convert, member.path, paths[member.label]))
    return many.in_turn(members, lambda member: convert(member.path, paths[member.label], **how))


@checked
def to_model(
    source: ModelSource, *, progress: Progress | None = None, **options: Unpack[ConvertKeywords]
) -> "onnx_ir.Model":
    """Converts a Core ML model to a checked ONNX model in memory. Notices are given as warnings.

    Large weights are read from the source when they are used, so it stays open while the model lives.
    """
    from mil2onnx.build import build_in_memory
    from mil2onnx.evaluation.converting import calibration, with_fastest_rules
    from mil2onnx.sources.opening import open_model

    chosen, progress, owner = Options.for_converting(options), progress or no_progress, ExitStack()
    with system_errors(), ExitStack() as files:
        opened = files.enter_context(open_model(on_disk(source), chosen))
        chosen, tune_notices = with_fastest_rules(opened, chosen, progress)
        refine = calibration(opened, chosen, progress)
        model, notices = build_in_memory(opened, chosen, progress, owner, refine)
        weakref.finalize(owner, files.pop_all().close)
    for notice in notices + tune_notices:
        warn(notice)
    return model


@checked
def run(
    model: "ModelSource | OnnxModel",
    inputs: Mapping[str, Any] | None = None,
    *,
    ep: str = "auto",
    inputs_file: PathLike | IOBase | None = None,
    output: PathLike | None = None,
    random_inputs: bool = False,
    seed: int = 0,
    load_state: PathLike | None = None,
    save_state: PathLike | None = None,
    on_report: Callable[[dict[str, Any]], None] | None = None,
    progress: Progress | None = None,
    **options: Unpack[SessionKeywords],
) -> list[dict[str, Any]]:
    """Runs a model and saves its outputs, as `mil2onnx run` does. For the arrays themselves, use `Session`.

    It returns a report on the run, or one for each file of a folder. Given `on_report`, it hands each
    to that as it is ready, and keeps none.
    """
    from mil2onnx.session import Session
    from mil2onnx.session.job import Job, Request

    request = Request.of(
        inputs or {}, inputs_file, seed if random_inputs else None, options, output, load_state, save_state
    )
    reports: list[dict[str, Any]] = []
    with Session(model, ep, progress=progress, **options) as session:
        Job(session, request).run(on_report or reports.append, progress or no_progress)
    return reports


@checked
def run_text(
    model: "ModelSource | OnnxModel",
    text: str | Sequence[str] | None = None,
    *,
    text_file: PathLike | IOBase | None = None,
    ep: str = "auto",
    inputs: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    on_report: Callable[[dict[str, Any]], None] | None = None,
    progress: Progress | None = None,
    **options: Unpack[TextKeywords],
) -> dict[str, Any]:
    """Runs a text model on texts, or on each line of a file, and saves the results, as `mil2onnx run` does.

    It returns a summary, and `on_report` gets each text's result. To keep the model, use `TextEncoder`.
    """
    from mil2onnx.tasks.text.encoder import TextEncoder
    from mil2onnx.tasks.text.job import TextJob

    with system_errors():
        job = TextJob(text, text_file, InputOptions.from_keywords(options).encoding, output)
        with TextEncoder(model, ep, inputs=inputs, progress=progress, **options) as encoder:
            return job.run(encoder, on_report or (lambda _: None), progress or no_progress)


@checked
def chat(
    model: PathLike,
    prompt: str | None = None,
    *,
    messages: Sequence[Mapping[str, Any]] | PathLike = (),
    system: str | None = None,
    ep: str = "auto",
    progress: Progress | None = None,
    **options: Unpack[ChatKeywords],
) -> "Reply":
    """Gives a language model's reply to a prompt, or to messages. For streaming or more turns, use `Chat`."""
    from mil2onnx.tasks.chat.conversation import Chat

    with Chat(model, ep, messages=messages, system=system, progress=progress, **options) as conversation:
        return conversation.reply(prompt)


@checked
def inspect(
    model: "ModelSource | OnnxModel", ep: str | None = None, **options: Unpack[ConvertKeywords]
) -> "Inspection":
    """Describes a source or an ONNX file, and where the provider `ep` puts its nodes."""
    from mil2onnx.evaluation import inspection
    from mil2onnx.tasks.whole_models import with_own_layout

    return with_own_layout(inspection.inspect(model, ep, Options.for_converting(options)), model)


@checked
def inspect_many(
    sources: Sequence[PathLike] | PathLike, ep: str | None = None, **options: Unpack[ConvertKeywords]
) -> "Iterator[Outcome[Inspection]]":
    """Describes each model that the sources hold, as the iterator is read."""
    from mil2onnx.evaluation import many
    from mil2onnx.tasks.whole_models import as_part_of, layout_of_parts

    members, layout = many.members(sources, Options.for_converting(options)), layout_of_parts(sources)
    return many.in_turn(
        members, lambda each: as_part_of(layout, inspect(each.path, ep, **options), each.path)
    )


@checked
def verify(
    source: "ModelSource | OnnxModel",
    ep: str = "auto",
    *,
    inputs: Mapping[str, Any] | None = None,
    inputs_file: PathLike | IOBase | None = None,
    seed: int = 0,
    expected: Mapping[str, Any] | PathLike | None = None,
    against: PathLike = "auto",
    min_snr: float | None = None,
    save_case: PathLike | None = None,
    **options: Unpack[EvaluationKeywords],
) -> "Verification":
    """Converts a model, runs it once and compares the numbers. Inputs that are not given are made up.

    `against` is "auto", "lowering", "coreml", or the path of an ONNX file or of a source.
    """
    from mil2onnx.evaluation import verification
    from mil2onnx.evaluation.cases import Case

    case = Case.of(inputs or {}, inputs_file, seed, options)
    return verification.verify(source, ep, case, options, expected, against, min_snr, save_case)


@checked
def bench(
    model: "ModelSource | OnnxModel",
    eps: Sequence[str] | str = (),
    *,
    inputs: Mapping[str, Any] | None = None,
    inputs_file: PathLike | IOBase | None = None,
    seed: int = 0,
    runs: int | None = None,
    top: int = 10,
    progress: Progress | None = None,
    **options: Unpack[EvaluationKeywords],
) -> "list[Benchmark]":
    """Times a model on these providers, or on all that `auto` may take."""
    from mil2onnx.evaluation import benchmarking
    from mil2onnx.evaluation.cases import Case

    case, names = Case.of(inputs or {}, inputs_file, seed, options), [eps] if isinstance(eps, str) else eps
    return benchmarking.bench(model, names, case, options, runs, top, progress or no_progress)


@checked
def transcribe(
    model: PathLike,
    recordings: Sequence[PathLike | IOBase] | PathLike | IOBase,
    *,
    language: str | None = None,
    output: PathLike | None = None,
    format: str | None = None,
    parts: Sequence[str] = (),
    ep: str = "auto",
    on_segment: "Callable[[Segment], None] | None" = None,
    on_done: "Callable[[Transcribed], None] | None" = None,
    progress: Progress | None = None,
    **options: Unpack[SessionKeywords],
) -> "list[Transcribed]":
    """Transcribes recordings and saves them, as `mil2onnx transcribe` does. `Transcriber` keeps the model.

    Each result has a `file` and a `transcript`. Among several, one that fails has an `error` instead.
    """
    from mil2onnx.tasks.speech.job import Job
    from mil2onnx.tasks.speech.transcriber import Transcriber

    job = Job(recordings, output, format)
    with Transcriber(model, ep, parts=parts, progress=progress, **options) as transcriber:
        return job.run(transcriber, language, on_segment, on_done)


@checked
def selftest(eps: Sequence[str] | str = (), *, progress: Progress | None = None) -> "SelfTest":
    """Runs the bundled examples on these providers, or on all that are present, and reports on each run."""
    from mil2onnx import selftesting

    return selftesting.selftest([eps] if isinstance(eps, str) else eps, progress or no_progress)


def providers() -> "list[ProviderSummary]":
    """Lists the execution providers that are present, and then those that we know how to get."""
    from mil2onnx.runtime.providers import summaries

    return sorted(summaries(), key=lambda each: not each.present)


@checked
def rules(target: str | None = None) -> "list[RuleSummary]":
    """Lists the rewrite rules that `without` can switch off, or only those of one target."""
    from mil2onnx.targets import all_rules

    return [
        rule for rule in all_rules() if not target or choice_of("target", target, ALL_TARGETS) in rule.targets
    ]


def cache_dir() -> Path:
    """The folder of converted models, and of those that providers have compiled."""
    from mil2onnx.cache import locations

    return locations.cache_dir()


def clear_cache() -> int:
    """Empties the cache, leaving anything else in its folder. It returns the bytes freed."""
    from mil2onnx.cache import eviction

    with system_errors():
        return eviction.clear()
