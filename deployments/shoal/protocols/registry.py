"""The list of the APIs that a router serves.

To add a protocol, give it a folder here with a subclass of `Api` that is built from an `ApiContext`, and list that
class below. The order does not matter.
"""

from collections.abc import Callable

from shoal.protocols.admin.api import AdminApi
from shoal.protocols.context import ApiContext
from shoal.protocols.kserve.grpc_api import KServeGrpcApi
from shoal.protocols.kserve.http_api import KServeHttpApi
from shoal.protocols.openai.api import OpenAiApi
from shoal.protocols.tf_serving.master_api import TfMasterApi
from shoal.protocols.tf_serving.rest_api import TfServingRestApi
from shoal.protocols.tf_serving.serving_api import TfServingGrpcApi
from shoal.transports.api import Api

_APIS: tuple[Callable[[ApiContext], Api], ...] = (
    KServeHttpApi,
    KServeGrpcApi,
    TfServingRestApi,
    TfServingGrpcApi,
    TfMasterApi,
    OpenAiApi,
    AdminApi,
)


def make_apis(context: ApiContext) -> list[Api]:
    return [make(context) for make in _APIS]
