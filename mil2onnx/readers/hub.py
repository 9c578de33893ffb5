"""`hf://owner/repo[@revision]/path` sources, through the optional huggingface_hub package."""

import glob
from pathlib import Path, PurePosixPath

from mil2onnx.errors import Mil2OnnxError, printable

SCHEME = "hf://"
_BUNDLES = (".mlpackage", ".mlmodelc")


def download(address: str) -> Path:
    """Fetches only the model's own files, into the usual Hugging Face cache."""
    parts = [part for part in address.removeprefix(SCHEME).split("/") if part]
    if len(parts) < 2 or ".." in parts:
        raise Mil2OnnxError(f"'{printable(address)}' is not of the form hf://owner/repo/path")
    inside = PurePosixPath(*parts[2:])
    snapshot = download_files(f"{SCHEME}{parts[0]}/{parts[1]}", _patterns(inside))
    path = Path(snapshot, inside)
    if not path.exists():
        raise Mil2OnnxError(
            f"{parts[0]}/{parts[1]} has no '{printable(str(inside))}'"
            if inside.parts
            else f"{address} has no Core ML model"
        )
    return path


def download_files(repository: str, patterns: list[str]) -> Path:
    """The folder of `owner/repo[@revision]`, with the files that match."""
    try:
        import huggingface_hub
    except ImportError:
        raise Mil2OnnxError(
            "downloads from the hub need the 'hub' extra: pip install huggingface_hub"
        ) from None
    name, _, revision = repository.removeprefix(SCHEME).partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo_id=name, revision=revision or None, allow_patterns=patterns
            )
        )
    except Exception as error:  # Its errors share no base, and change with its HTTP client.
        reason = printable(" ".join(str(error).split()))
        raise Mil2OnnxError(f"cannot download {printable(repository)}: {reason}") from error


def _patterns(inside: PurePosixPath) -> list[str]:
    if not inside.parts:
        loose = [
            "*.mlmodel",
            "*.mil",
            "*.zip",
            "Manifest.json",
            "coremldata.bin",
            "metadata.json",
            "Data/*",
            "weights/*",
        ]
        return [f"*{suffix}/*" for suffix in _BUNDLES] + loose
    model = next((folder for folder in reversed(inside.parents) if folder.suffix in _BUNDLES), inside)
    patterns = [glob.escape(str(model)), glob.escape(str(model)) + "/*"]
    if model.suffix in (".mil", ".mlmodel"):
        beside = [
            glob.escape(str(model.with_name(name))) for name in ("weights", "metadata.json", "coremldata.bin")
        ]
        patterns += [beside[0] + "/*", *beside[1:]]
    return patterns
