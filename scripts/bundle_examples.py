"""Packs the example models and their cases into the package, for `mil2onnx selftest`.

    python -m scripts.bundle_examples

As one archive they add no long paths to an install, which Windows limits.
"""

import zipfile

from mil2onnx.selftesting.examples import ARCHIVE
from scripts.environments import CHECKOUT


def example_files() -> dict[str, bytes]:
    folder = CHECKOUT / "models"
    paths = [*folder.glob("*.ml*/**/*"), *folder.glob("cases/*.npz")]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def main() -> None:
    with zipfile.ZipFile(ARCHIVE, "w") as archive:
        for name, content in sorted(example_files().items()):
            # A ZipInfo has a fixed date, so the same files give the same archive.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
