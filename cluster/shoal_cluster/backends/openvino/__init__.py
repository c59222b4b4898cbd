"""The backend for OpenVINO."""

from shoal_cluster.config.registration import BuiltInRegistration

PROPERTIES = ("PERFORMANCE_HINT", "INFERENCE_NUM_THREADS", "NUM_STREAMS", "INFERENCE_PRECISION_HINT")
"""The parameters that are passed on to OpenVINO."""

REGISTRATION = BuiltInRegistration(
    name="openvino",
    implementation=f"{__name__}.backend:OpenVinoBackend",
    files={"model.xml": ""},
    parameters=(*PROPERTIES, "RESHAPE_IO_LAYERS", "ENABLE_BATCH_PADDING", "SKIP_OV_DYNAMIC_BATCHSIZE"),
    package="openvino",
    extra="openvino",
)
