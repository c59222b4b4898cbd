"""The backend for TensorFlow."""

from shoal_cluster.config.defaults import SAVED_MODEL_FILES
from shoal_cluster.config.registration import BuiltInRegistration

REGISTRATION = BuiltInRegistration(
    name="tensorflow",
    implementation=f"{__name__}.backend:SavedModelBackend",
    files=dict.fromkeys(("model.savedmodel", *SAVED_MODEL_FILES), "tensorflow_savedmodel"),
    parameters=("TF_GRAPH_TAG", "TF_SIGNATURE_DEF", "TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS"),
    package="tensorflow",
    extra="tensorflow",
    shared_files=("*",),
    process_parameters=("TF_NUM_INTRA_THREADS", "TF_NUM_INTER_THREADS"),
    check=f"{__name__}.header:check_revision",
)
