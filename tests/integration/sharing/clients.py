import numpy as np

import shoal


def connect(server, token="admin", router=0):
    return shoal.connect(server.routers()[router].grpc, token=token)


def column(values):
    return {"x": np.float32(values).reshape(-1, 1)}
