"""Sources on the Hugging Face hub, through the optional huggingface_hub package."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.sources import archive
from mil2onnx.sources.search import BUNDLE_SUFFIXES, CONFIGURATIONS, FILE_SUFFIXES, configuration_folders

_SCHEME = "hf://"
_PAGE = re.compile(r"https?://(?:huggingface|hf)\.co/", re.IGNORECASE)
_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?:@\w[\w./-]*)?", re.ASCII)
_PLAIN_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?")


@dataclass(frozen=True)
class _Address:
    repository: str
    revision: str | None
    path: PurePosixPath
    kind: str = "model"


def is_address(text: str) -> bool:
    return text.startswith(_SCHEME) or bool(_PAGE.match(text))


def is_name(text: str) -> bool:
    """Whether this has the form `[owner/]repo[@revision]`."""
    return bool(_NAME.fullmatch(text))


def repository_of(text: str) -> str | None:
    """The name of the repository that an address is in, or None if it is no address of a model."""
    if not is_address(text) or (address := _parse(text)).kind != "model":
        return None
    return address.repository + (f"@{address.revision}" if address.revision else "")


def download(text: str) -> Path:
    """Fetches only the model's own files, into the usual Hugging Face cache."""
    address = _parse(text)
    path = _snapshot(address, _patterns(address.path)) / address.path
    if not path.exists():
        lacking = f"'{printable(str(address.path))}'" if address.path.parts else "Core ML model"
        raise Mil2OnnxError(f"{address.repository} has no {lacking}")
    return path


def download_with_neighbours(text: str, patterns: list[str]) -> Path:
    """Does `download`, and also fetches the files that match, within the address and beside it."""
    path, address = download(text), _parse(text)
    is_model = address.path.name.lower().endswith((*BUNDLE_SUFFIXES, *FILE_SUFFIXES, ".onnx"))
    folder = PurePosixPath(glob.escape(str(address.path.parent if is_model else address.path)))
    _snapshot(address, [str(folder / pattern) for pattern in patterns])
    return path


def download_files(repository: str, patterns: list[str]) -> Path:
    """The folder of `owner/repo[@revision]`, with the files that match."""
    if is_address(repository):
        return _snapshot(_parse(repository), patterns)
    name, _, revision = repository.partition("@")
    return _snapshot(_Address(name, revision or None, PurePosixPath()), patterns)


def _library() -> Any:
    try:
        import huggingface_hub
    except ImportError:
        raise Mil2OnnxError(
            "downloads from the hub need the 'hub' extra: pip install huggingface_hub"
        ) from None
    return huggingface_hub


def _parse(text: str) -> _Address:
    library, tidy = _library(), re.sub(r"(?<![:/])/{2,}", "/", text)
    complaint = f"'{printable(text)}' is not of the form hf://owner/repo[@revision]/path"
    if hasattr(library, "parse_hf_uri"):
        try:
            uri = library.parse_hf_uri(tidy)
        except ValueError as error:
            raise Mil2OnnxError(f"{complaint}: {_reason(error)}") from None
        address = _Address(uri.id, uri.revision, PurePosixPath(uri.path_in_repo), uri.type)
    elif plain := _PLAIN_ADDRESS.fullmatch(tidy):  # The releases that transformers 4 pins lack that parser.
        address = _Address(plain[1], plain[2], PurePosixPath(plain[3] or ""))
    else:
        raise Mil2OnnxError(f"{complaint}; other forms need a newer huggingface_hub")
    if ".." in address.path.parts or address.kind == "bucket":
        raise Mil2OnnxError(complaint)
    return address


def _snapshot(address: _Address, patterns: list[str]) -> Path:
    library = _library()
    kind = {} if address.kind == "model" else {"repo_type": address.kind}
    try:
        return Path(
            library.snapshot_download(
                repo_id=address.repository, revision=address.revision, allow_patterns=patterns, **kind
            )
        )
    except Exception as error:  # Its errors share no base, and change with its HTTP client.
        revision = f"@{address.revision}" if address.revision else ""
        shown = printable(f"{_SCHEME}{address.repository}{revision}")
        raise Mil2OnnxError(f"cannot download {shown}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    return printable(" ".join(str(error).split()))


def _patterns(inside: PurePosixPath) -> list[str]:
    if not inside.parts:
        bundles = [f"*{_any_case(suffix)}/*" for suffix in BUNDLE_SUFFIXES]
        files = [f"*{_any_case(suffix)}" for suffix in FILE_SUFFIXES + archive.SUFFIXES]
        # The repository may itself be a model, and loose programs have their weights beside them.
        parts = ["Manifest.json", "Data/*", "coremldata.bin", "metadata.json", "model.espresso.*"]
        parts += [f"{folder}{name}" for folder in ("", "*/") for name in CONFIGURATIONS]
        return bundles + files + parts + ["model[0-9]*/coremldata.bin", "weights/*", "*/weights/*.bin"]
    bundle = (folder for folder in reversed(inside.parents) if folder.suffix.lower() in BUNDLE_SUFFIXES)
    model = next(bundle, inside)
    own = glob.escape(str(model))
    patterns = [own, f"{own}/*", f"{own}.data"]
    for beside in configuration_folders(PurePosixPath(own).parent):
        patterns += [str(beside / name) for name in CONFIGURATIONS]
    if model.name.lower().endswith(FILE_SUFFIXES):
        folder = PurePosixPath(glob.escape(str(model.parent)))
        patterns += [str(folder / name) for name in ("weights/*", "metadata.json", "coremldata.bin")]
    return patterns


def _any_case(text: str) -> str:
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", text)
