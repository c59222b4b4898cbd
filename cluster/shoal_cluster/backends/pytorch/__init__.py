"""The backend for PyTorch."""

from shoal_cluster.config.registration import BuiltInRegistration

REGISTRATION = BuiltInRegistration(
    name="pytorch",
    implementation=f"{__name__}.backend:TorchBackend",
    files={"model.pt": "pytorch_libtorch", "model.pt2": "torch_aoti"},
    parameters=("INTRA_OP_THREAD_COUNT",),
    package="torch",
    extra="torch",
    optimizations=("optimization.cuda.graphs",),
    shared_files=("*.pt",),
    process_parameters=("INTRA_OP_THREAD_COUNT",),
    check=f"{__name__}.signature:check_revision",
)
