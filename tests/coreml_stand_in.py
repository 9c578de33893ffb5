"""What ONNX Runtime's Core ML provider does with a graph, and where it fails or goes wrong on real tensors.

Unlike the forecast, it optimises the file with its real weights, and groups nodes as the runtime does.

It computes on the CPU, and fails on an empty tensor of flexible shape, a negative gather index or an integer
beyond 32 bits. It cannot show that Core ML compiles a partition, or computes it correctly.
"""

from collections import deque

import numpy as np
import onnx
import onnxruntime as ort

from mil2onnx.placement import coreml_facts, optimiser
from mil2onnx.placement.views import SCAFFOLD, running_nodes, typed

_REAL_SESSION = ort.InferenceSession
_INT32 = np.iinfo(np.int32)


class BrokenRuleError(RuntimeError):
    pass


def _partitions(nodes, taken):
    """In waves: a CPU node that reads a result of the open partition waits until that is closed."""
    makers = {value.name: index for index, node in enumerate(nodes) for value in node.outputs}
    needs = [{makers[name] for name in node.reads if name in makers} for node in nodes]
    readers = [[] for _ in nodes]
    for index, sources in enumerate(needs):
        for source in sources:
            readers[source].append(index)
    missing = list(map(len, needs))
    ready, partitions = deque(index for index, count in enumerate(missing) if not count), []
    while ready:
        members, waiting = set(), deque()
        while ready:
            index = ready.popleft()
            if index in taken:
                members.add(index)
            elif needs[index] & members:
                waiting.append(index)
                continue
            for reader in readers[index]:
                missing[reader] -= 1
                if not missing[reader]:
                    ready.append(reader)
        partitions += [[nodes[index] for index in sorted(members)]] if members else []
        ready = waiting
    return partitions


class CoreMLProvider:
    def __init__(self, model):
        model = onnx.ModelProto.FromString(typed(model).SerializeToString())
        optimiser.add_scaffold(model, coreml_facts.OPS)
        self._model = optimiser.optimised(model.SerializeToString())
        nodes = running_nodes(self._model.graph)
        self.input_shapes = [[d.dim_value for d in x.type.tensor_type.shape.dim] for x in model.graph.input]
        taken = {index for index, reason in enumerate(coreml_facts.objections(nodes)) if reason is None}
        self.partitions = [
            [node for node in partition if not node.name.startswith(SCAFFOLD)]
            for partition in _partitions(nodes, taken)
        ]
        self.cpu_nodes = [
            n for i, n in enumerate(nodes) if i not in taken and not n.name.startswith(SCAFFOLD)
        ]
        self._nodes = [nodes[index] for index in sorted(taken)]
        self._session = None
        # It writes the weights of these into the program's text. That is no failure, but takes gigabytes.
        self.inlined = [n.name for n in self._nodes if n.op == "Gemm" and not n.attributes.get("transB")]

    def check(self, feeds):
        """Raises `BrokenRuleError` if the real provider would fail this call, or could get it wrong."""
        tensors = self._tensors(feeds)
        for node in self._nodes:
            # The builders read constant bounds and axes themselves, and so never narrow them.
            operands = node.inputs[:1] if node.op == "Slice" else node.inputs
            for value in filter(None, (*operands, *node.outputs)):
                array = tensors.get(value.name)
                if array is not None and not array.size and None in value.sizes:
                    raise BrokenRuleError(f"'{value.name}' has a dynamic shape, and zero elements")
                if value.dtype == "int64" and not ((array >= _INT32.min) & (array <= _INT32.max)).all():
                    raise BrokenRuleError(f"'{value.name}' does not fit the 32 bits that it is narrowed to")
            if node.op == "Gather" and (tensors[node.inputs[1].name] < 0).any():
                raise BrokenRuleError(f"'{node.name}' gets a negative index, which Core ML leaves undefined")

    def _tensors(self, feeds):
        """The flexible and the integer tensors of its nodes, in one call."""
        values = [value for node in self._nodes for value in (*node.inputs, *node.outputs) if value]
        names = {v.name for v in values if None in v.sizes or v.dtype in ("int32", "int64")}
        if self._session is None:
            graph = self._model.graph
            graph.output.extend(onnx.ValueInfoProto(name=n) for n in names - {v.name for v in graph.output})
            options = ort.SessionOptions()
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level, options.intra_op_num_threads = 4, 1
            self._session = _REAL_SESSION(self._model.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(names, self._session.run(list(names), feeds))) if names else {}
