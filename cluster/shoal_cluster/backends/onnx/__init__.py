"""The backend for ONNX Runtime."""

from shoal_cluster.config.registration import BuiltInRegistration

REGISTRATION = BuiltInRegistration(
    name="onnxruntime",
    implementation=f"{__name__}.backend:OnnxBackend",
    files={"model.onnx": "onnxruntime_onnx"},
    parameters=("intra_op_thread_count", "inter_op_thread_count", "execution_mode"),
    package="onnxruntime",
    extra="onnx",
    optimizations=("optimization.graph", "optimization.cuda.graphs"),
    shared_files=("*",),
    check="shoal_cluster.backends.loading:check_by_loading",
)
