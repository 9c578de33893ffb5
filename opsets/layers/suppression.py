"""Non-maximum suppression as a layer."""

from mil2onnx.graph.nodes import Tensor

from ..builder import Builder
from ..suppression import surviving_boxes
from .fields import Params
from .integers import integer
from .registry import layer


@layer("NonMaximumSuppression", limits="As MIL's `non_maximum_suppression`.")
def non_maximum_suppression(
    b: Builder,
    params: Params,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    max_boxes: Tensor | None = None,
) -> list[Tensor]:
    iou = b.reshape(iou_threshold or b.tensor(params.iouThreshold), [1])
    least = b.reshape(score_threshold or b.tensor(params.scoreThreshold), [1])
    most = integer(b, max_boxes) if max_boxes else params.maxBoxes
    return surviving_boxes(b, boxes, scores, iou, least, most, params.perClassSuppression)
