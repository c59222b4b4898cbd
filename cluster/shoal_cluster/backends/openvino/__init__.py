"""The backend for OpenVINO."""

from shoal_cluster.config.registration import BuiltInRegistration

REGISTRATION = BuiltInRegistration(
    name="openvino",
    implementation=f"{__name__}.backend:OpenVinoBackend",
    files={"model.xml": ""},
    parameters=(
        *("PERFORMANCE_HINT", "INFERENCE_NUM_THREADS", "NUM_STREAMS", "INFERENCE_PRECISION_HINT", "HINT_BF16"),
        *("RESHAPE_IO_LAYERS", "ENABLE_BATCH_PADDING", "SKIP_OV_DYNAMIC_BATCHSIZE", "CPU_EXTENSION_PATH"),
    ),
    package="openvino",
    extra="openvino",
    shared_files=("*",),
    process_parameters=("CPU_EXTENSION_PATH",),
    check="shoal_cluster.backends.loading:check_by_loading",
)
