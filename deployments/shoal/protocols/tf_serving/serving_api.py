"""Serves `tensorflow.serving.PredictionService` and `ModelService`."""

from functools import partial

from shoal.protocols import large_fields
from shoal.protocols.context import ApiContext
from shoal.protocols.parameters import check_tensor_count
from shoal.protocols.tf_serving.predict_stream import PredictStream, StreamMemory
from shoal.protocols.tf_serving.service import Service
from shoal.transports.access import Permission
from shoal.transports.api import Api
from shoal.transports.grpc_methods import Call, Methods, Rpc, bytes_handler
from shoal.transports.offload import helpers
from shoal_cluster.backends.tensorflow.prediction import Prediction
from shoal_cluster.backends.tensorflow.tasks import model_spec_of
from shoal_cluster.config import signatures
from shoal_cluster.core import tensor_proto
from shoal_cluster.core.errors import FailedPrecondition, InvalidRequest
from shoal_cluster.core.tensors import Tensor
from shoal_protos import serving_pb2 as pb

# Field 2 of a map's entry is its value. Fields 4, 5 and 6 of a tensor are its raw bytes, its floats and its doubles.
LARGE_INPUTS = {pb.PredictRequest.INPUTS_FIELD_NUMBER: {2: {4: None}}}
_LARGE_OUTPUTS = {pb.PredictResponse.OUTPUTS_FIELD_NUMBER: {2: {4: None, 5: None, 6: None}}}
_SIGNATURES = "signature_def"
_SIGNATURES_TYPE = "type.googleapis.com/tensorflow.serving.SignatureDefMap"


class TfServingGrpcApi(Api):
    """The gRPC methods of TensorFlow Serving."""

    def __init__(self, context: ApiContext) -> None:
        self._service = Service(context.gateway, context.controller)
        self._settings = context.gateway.settings

    def methods(self) -> Methods:
        stream = partial(PredictStream, self._service, StreamMemory(self._settings.max_stream_bytes))
        several = bytes_handler(self._multi_inference)
        prediction = Methods.of(
            "tensorflow.serving.PredictionService",
            Rpc("Predict", pb.PredictRequest, pb.PredictResponse, bytes_handler(self._predict)),
            Rpc("PredictStreamed", pb.PredictRequest, pb.PredictResponse, stream, takes_stream=True, sends_stream=True),
            Rpc("Classify", pb.ExamplesRequest, pb.ClassifyResponse, bytes_handler(self._classify)),
            Rpc("Regress", pb.ExamplesRequest, pb.RegressResponse, bytes_handler(self._regress)),
            Rpc("MultiInference", pb.MultiInferenceRequest, pb.MultiInferenceResponse, several),
            Rpc.of("GetModelMetadata", pb.MetadataRequest, pb.MetadataResponse, self._metadata),
        )
        return prediction | Methods.of(
            "tensorflow.serving.ModelService",
            Rpc.of("GetModelStatus", pb.StatusRequest, pb.StatusResponse, lambda r: self._service.status(r.model_spec)),
            Rpc.of("HandleReloadConfigRequest", pb.ReloadRequest, pb.ReloadResponse, self._reload, Permission.MANAGE),
        )

    async def _predict(self, call: Call, payload: bytes) -> bytes:
        work_bytes = len(large_fields.cut(payload, LARGE_INPUTS)[0])
        limit = self._settings.grpc_max_input_size
        model_spec, inputs, output_filter = await helpers.decode(work_bytes, _decode_prediction, payload, limit)
        served = self._service.choose(model_spec, call)
        name = model_spec.signature_name or signatures.DEFAULT
        prediction = Prediction(
            served.spec, signatures.find(served.spec, name, FailedPrecondition), inputs, output_filter
        )
        response = await self._service.run(served, model_spec, prediction.request, call)
        outputs, answered = prediction.outputs(response), model_spec_of(served.spec, name)
        answered.version.value = response.version
        typed = not self._settings.enable_serialization_as_tensor_content
        work_bytes = sum(len(tensor.data) for tensor in outputs.values() if not _is_sent_raw(tensor, typed))
        encode = partial(encode_prediction, typed=typed)
        return await helpers.run(work_bytes, encode, outputs, answered)

    async def _classify(self, call: Call, payload: bytes) -> bytes:
        done = await self._one_task(signatures.CLASSIFY, call, payload)
        return pb.ClassifyResponse(result=done.classification_result, model_spec=done.model_spec).SerializeToString()

    async def _regress(self, call: Call, payload: bytes) -> bytes:
        done = await self._one_task(signatures.REGRESS, call, payload)
        return pb.RegressResponse(result=done.regression_result, model_spec=done.model_spec).SerializeToString()

    async def _one_task(self, method: str, call: Call, payload: bytes) -> pb.TaskResult:
        request = pb.ExamplesRequest.FromString(payload)
        task = pb.Task(model_spec=request.model_spec, method_name=method)
        return (await self._service.run_tasks([task], request.input, call))[0]

    async def _multi_inference(self, call: Call, payload: bytes) -> bytes:
        request = pb.MultiInferenceRequest.FromString(payload)
        results = await self._service.run_tasks(request.tasks, request.input, call)
        return pb.MultiInferenceResponse(results=results).SerializeToString()

    async def _metadata(self, request: pb.MetadataRequest) -> pb.MetadataResponse:
        if set(request.metadata_field) != {_SIGNATURES}:
            raise InvalidRequest(f"metadata_field must be {_SIGNATURES!r}, which is all that there is")
        spec = self._service.resolve(request.model_spec).spec
        response = pb.MetadataResponse(model_spec=model_spec_of(spec))
        packed = response.metadata[_SIGNATURES]
        packed.type_url, packed.value = _SIGNATURES_TYPE, signatures.signatures_of(spec).SerializeToString()
        return response

    async def _reload(self, request: pb.ReloadRequest) -> pb.ReloadResponse:
        await self._service.controller.replace_list(request.config.SerializeToString())
        return pb.ReloadResponse(status=pb.Status())


def _decode_prediction(payload: bytes, limit_bytes: int) -> tuple[pb.ModelSpec, dict[str, Tensor], list[str]]:
    request, views = large_fields.parse(pb.PredictRequest, payload, LARGE_INPUTS)
    check_tensor_count(len(request.inputs) + len(request.output_filter))
    named = list(request.inputs.items())
    tensors = tensor_proto.decode_all(named, limit_bytes, views)
    inputs = {alias: tensor for (alias, _), tensor in zip(named, tensors, strict=True)}
    return request.model_spec, inputs, list(request.output_filter)


def _is_sent_raw(tensor: Tensor, typed: bool) -> bool:
    return tensor.datatype in ("FP32", "FP64") or (not typed and tensor.datatype != "BYTES")


def encode_prediction(outputs: dict[str, Tensor], named: pb.ModelSpec, *, typed: bool) -> bytes:
    """Serializes a PredictResponse. A tensor that is sent as its own bytes is copied only once."""
    response, views = pb.PredictResponse(model_spec=named), large_fields.Views()
    for alias, tensor in outputs.items():
        if _is_sent_raw(tensor, typed):
            tensor = Tensor(tensor.datatype, tensor.shape, large_fields.placeholder(tensor.data, views))
        response.outputs[alias].CopyFrom(tensor_proto.encode(tensor, typed=typed))
    return large_fields.serialize(response, views, _LARGE_OUTPUTS)
