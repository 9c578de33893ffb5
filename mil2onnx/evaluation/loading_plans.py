"""How a session loads a file on a provider that compiles it. The cache spares later runs the forecast."""

from mil2onnx.runnable import Runnable
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import Provider, ProviderError


def as_loaded(model: Runnable, file: OnnxFile, provider: Provider, must_be_whole: bool = False) -> OnnxFile:
    """The file as a session loads it. With `must_be_whole`, one in too many partitions is refused.

    The first-run check compares a detector's boxes before suppression. Where loading means compiling, they
    are outputs from the start, whether a check is due or not, so that the model is compiled once.
    """
    if not provider.compiles_partitions:
        return file
    question = "loading plan", provider.name, file.content_key(), must_be_whole
    if known := model.recall(question):
        boxes, problem = known.facts
    else:
        from mil2onnx.evaluation import placement

        proto = file.read()
        boxes = placement.add_boxes_as_outputs(proto.graph)
        is_forecast = must_be_whole and provider.most_partitions is not None
        problem = (
            placement.too_divided(placement.forecast_for(proto, provider), provider) if is_forecast else None
        )
        model.remember(question, [boxes, problem])
    if problem:
        raise ProviderError(f'{problem} (inspect the model with `ep="{provider.name}"`)')
    return file.also_giving(boxes)
