"""`mil2onnx cache`."""

import click

import mil2onnx
from mil2onnx.display import size_text

from .output import reporting, say, say_json


@click.command()
@click.argument("action", type=click.Choice(["dir", "clear"]))
@reporting
def cache(action: str, as_json: bool) -> None:
    """Show or empty the cache of converted models.

    The environment variable MIL2ONNX_CACHE_DIR moves it, and MIL2ONNX_CACHE_LIMIT sets its size, as in 10GB.
    """
    folder = mil2onnx.cache_dir()
    if action == "dir":
        return say_json({"dir": folder}) if as_json else say(str(folder))
    freed = mil2onnx.clear_cache()
    result = {"dir": folder, "freed": freed}
    return say_json(result) if as_json else say(f"freed {size_text(freed)} in {folder}")
