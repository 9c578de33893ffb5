import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Operation, types
from coremltools.converters.mil.mil.input_type import InputSpec, TensorInputType
from coremltools.converters.mil.mil.ops.defs._op_reqs import register_op
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

import mil2onnx
from mil2onnx.opsets import registry
from scripts import op_table
from tests.examples import needs_native_coremltools
from tests.programs import Converted, Input, run_and_compare

SAVED_OPS = sorted(SSAOpRegistry.core_ops.keys() - {"const", "_const_symbolic"})


@pytest.mark.parametrize("op", SAVED_OPS)
def test_every_op_and_argument_that_coremltools_knows(op):
    for target, definition in SSAOpRegistry.core_ops[op].items():
        lowering = registry.find(op, int(target.name.removeprefix("iOS")))
        assert lowering is not None
        for name, spec in definition.input_spec.input_types.items():
            if not name.startswith("_"):
                parameter = lowering.parameters[name]
                assert not (spec.optional and parameter.is_required), name
                assert spec.const or parameter.kind.__name__ in ("Tensor", "StateHandle"), (
                    f"{name} may be a run-time value"
                )


def test_the_op_table_is_current():
    assert op_table.PAGE.read_text(encoding="utf-8") == op_table.render(), "run: python -m scripts.op_table"


def test_a_user_lowers_an_op_of_their_own(own_registry):
    @mil2onnx.lowers("shifted_square")
    def shifted_square(b, x, shift: float = 0.0):
        return b.Add(b.Mul(x, x), shift)

    run_and_compare("shifted_square", [2.5, 10.5], x=Input([1.0, 3.0]), shift=1.5)
    with pytest.raises(mil2onnx.Mil2OnnxError, match="already has a lowering"):
        mil2onnx.lowers("shifted_square")(shifted_square)


@pytest.mark.filterwarnings("ignore")
@needs_native_coremltools
def test_a_custom_layer_is_lowered_by_its_class_name(own_registry, tmp_path):
    @register_op(is_custom_op=True)
    class times(Operation):
        input_spec = InputSpec(
            x=TensorInputType(type_domain=types.fp32), k=TensorInputType(const=True, type_domain=types.fp32)
        )
        bindings = {"class_name": "Times", "input_order": ["x"], "parameters": ["k"], "description": ""}  # noqa: RUF012

        def type_inference(self):
            return self.x.sym_type

    program = mb.program(input_specs=[mb.TensorSpec((2,))])(lambda x: mb.times(x=x, k=3.0))
    model = ct.convert(program, compute_precision=ct.precision.FLOAT32, skip_model_load=True)
    model.save(str(tmp_path / "m.mlpackage"))
    with pytest.raises(mil2onnx.Mil2OnnxError, match="Times .*unsupported op"):
        Converted(tmp_path / "m.mlpackage")
    mil2onnx.lowers("Times")(lambda b, x, k: b.Mul(x, k))
    assert Converted(tmp_path / "m.mlpackage").run(x=np.array([1, 2], np.float32))[0].tolist() == [3, 6]


def test_a_mistake_in_a_user_s_lowering_reaches_them_as_it_is(own_registry):
    @mil2onnx.lowers("mistaken")
    def mistaken(b, x):
        return x.shape[5]

    with pytest.raises(IndexError) as raised:
        run_and_compare("mistaken", [1.0], x=Input([1.0]))
    assert raised.traceback[-1].name == "mistaken"
