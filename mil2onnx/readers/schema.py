"""The part of Core ML's protobuf schema that we read. A test holds it against coremltools' own."""

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from mil2onnx.errors import Mil2OnnxError

# Model types that we only name in a refusal.
OTHER_MODEL_TYPES = {
    300: "glmRegressor",
    301: "supportVectorRegressor",
    302: "treeEnsembleRegressor",
    303: "neuralNetworkRegressor",
    304: "bayesianProbitRegressor",
    400: "glmClassifier",
    401: "supportVectorClassifier",
    402: "treeEnsembleClassifier",
    403: "neuralNetworkClassifier",
    404: "kNearestNeighborsClassifier",
    500: "neuralNetwork",
    501: "itemSimilarityRecommender",
    555: "customModel",
    556: "linkedModel",
    560: "classConfidenceThresholding",
    600: "oneHotEncoder",
    601: "imputer",
    602: "featureVectorizer",
    603: "dictVectorizer",
    604: "scaler",
    606: "categoricalMapping",
    607: "normalizer",
    609: "arrayFeatureExtractor",
    900: "identity",
    2000: "textClassifier",
    2001: "wordTagger",
    2002: "visionFeaturePrint",
    2003: "soundAnalysisPreprocessing",
    2004: "gazetteer",
    2005: "wordEmbedding",
    2006: "audioFeaturePrint",
    3000: "serializedModel",
}

# NAME=NUMBER:TYPE, then * if repeated or ? if one of the message's alternatives. On the wire a map
# is a list of entries and an enum an int32, so they are written that way.
MESSAGES = {
    "Model": "specificationVersion=1:int32 description=2:ModelDescription pipelineClassifier=200:Wrapped? "
    "pipelineRegressor=201:Wrapped? pipeline=202:Pipeline? mlProgram=502:Program? "
    "nonMaximumSuppression=610:Suppression? "
    + " ".join(f"{name}={number}:bytes?" for number, name in OTHER_MODEL_TYPES.items()),
    "Wrapped": "pipeline=1:Pipeline",
    "Pipeline": "models=1:Model*",
    "ModelDescription": "input=1:Feature* output=10:Feature* functions=20:FunctionDescription* "
    "defaultFunctionName=21:string metadata=100:Metadata",
    "FunctionDescription": "name=1:string input=2:Feature* output=3:Feature*",
    "Metadata": "shortDescription=1:string versionString=2:string author=3:string license=4:string "
    "userDefined=100:StringEntry*",
    "StringEntry": "key=1:string value=2:string",
    "Feature": "name=1:string shortDescription=2:string type=3:FeatureType",
    "FeatureType": "int64Type=1:bytes? doubleType=2:bytes? imageType=4:Image? multiArrayType=5:MultiArray? "
    "isOptional=1000:bool",
    "Image": "width=1:int64 height=2:int64 colorSpace=3:int32 enumeratedSizes=21:ImageSizes? "
    "imageSizeRange=31:ImageRange?",
    "ImageSizes": "sizes=1:ImageSize*",
    "ImageSize": "width=1:uint64 height=2:uint64",
    "ImageRange": "widthRange=1:SizeRange heightRange=2:SizeRange",
    "SizeRange": "lowerBound=1:uint64 upperBound=2:int64",
    "MultiArray": "shape=1:int64* dataType=2:int32 enumeratedShapes=21:Shapes shapeRange=31:ShapeRange "
    "intDefaultValue=41:int32? floatDefaultValue=51:float? doubleDefaultValue=61:double?",
    "Shapes": "shapes=1:Shape*",
    "Shape": "shape=1:int64*",
    "ShapeRange": "sizeRanges=1:SizeRange*",
    "Suppression": "pickTop=1:PickTop stringClassLabels=100:StringVector? int64ClassLabels=101:Int64Vector? "
    "iouThreshold=110:double confidenceThreshold=111:double confidenceInputFeatureName=200:string "
    "coordinatesInputFeatureName=201:string iouThresholdInputFeatureName=202:string "
    "confidenceThresholdInputFeatureName=203:string confidenceOutputFeatureName=210:string "
    "coordinatesOutputFeatureName=211:string",
    "PickTop": "perClass=1:bool",
    "StringVector": "vector=1:string*",
    "Int64Vector": "vector=1:int64*",
    "Program": "version=1:int64 functions=2:FunctionEntry*",
    "FunctionEntry": "key=1:string value=2:Function",
    "Function": "inputs=1:Variable* opset=2:string block_specializations=3:BlockEntry*",
    "BlockEntry": "key=1:string value=2:Block",
    "Block": "inputs=1:Variable* outputs=2:string* operations=3:Operation*",
    "Operation": "type=1:string inputs=2:ArgumentEntry* outputs=3:Variable* blocks=4:Block* "
    "attributes=5:ValueEntry*",
    "ArgumentEntry": "key=1:string value=2:Argument",
    "Argument": "arguments=1:Binding*",
    "Binding": "name=1:string? value=2:Value?",
    "ValueEntry": "key=1:string value=2:Value",
    "Variable": "name=1:string type=2:ValueType",
    "ValueType": "tensorType=1:TensorType? listType=2:ListType? dictionaryType=4:DictionaryType? "
    "stateType=5:StateType?",
    "TensorType": "dataType=1:int32 rank=2:int64 dimensions=3:Dimension*",
    "ListType": "type=1:ValueType length=2:Dimension",
    "DictionaryType": "keyType=1:ValueType valueType=2:ValueType",
    "StateType": "wrappedType=1:ValueType",
    "Dimension": "constant=1:ConstantDimension? unknown=2:UnknownDimension?",
    "ConstantDimension": "size=1:uint64",
    "UnknownDimension": "variadic=1:bool",
    "Value": "type=2:ValueType immediateValue=3:Immediate? blobFileValue=5:BlobFile?",
    "Immediate": "tensor=1:TensorValue? list=3:ListValue?",
    "ListValue": "values=1:Value*",
    "BlobFile": "fileName=1:string offset=2:uint64",
    "TensorValue": "floats=1:Floats? ints=2:Ints? bools=3:Bools? strings=4:Strings? longInts=5:LongInts? "
    "doubles=6:Doubles? bytes=7:Bytes?",
    "Floats": "values=1:float*",
    "Ints": "values=1:int32*",
    "Bools": "values=1:bool*",
    "Strings": "values=1:string*",
    "LongInts": "values=1:int64*",
    "Doubles": "values=1:double*",
    "Bytes": "values=1:bytes",
}


@cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"mil2onnx.{name}"))


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="mil2onnx.proto", package="mil2onnx", syntax="proto3")
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        if "?" in fields:
            message.oneof_decl.add(name="kind")
        for name, number, kind, mark in re.findall(r"(\w+)=(\d+):(\w+)([*?]?)", fields):
            field = message.field.add(name=name, number=int(number))
            field.label = Field.LABEL_REPEATED if mark == "*" else Field.LABEL_OPTIONAL
            if kind in MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".mil2onnx.{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
            if mark == "?":
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def parse(name: str, data: bytes, filename: str) -> Any:
    try:
        return message_class(name).FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Mil2OnnxError(
            f"{filename} is not a valid Core ML protobuf: it is damaged, truncated or nested too deeply"
        ) from None
