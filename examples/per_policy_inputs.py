"""Sends a request with one buffer for each host policy. Only the buffer that the chosen instance needs is sent.

Run it on a Ray cluster of two nodes or more, whose workers were started with `--labels=role=worker`.
"""

import numpy as np
import ray

import shoal

POLICIES = {"near": {"labels": {"role": "!worker"}}, "far": {"labels": {"role": "worker"}}}
GROUPS = 'instance_group [ { name: "near" host_policy: "near" }, { name: "far" host_policy: "far" } ]'


class Total(shoal.Model):
    """A model that sums each row of its input."""

    def infer(self, inputs):
        return {"total": inputs["x"].sum(axis=1)}


def main() -> None:
    ray.init(address="auto", logging_level="ERROR")
    with shoal.serve(
        name="policies", host_policies=POLICIES, allow_http=False, allow_grpc=False, allow_metrics=False
    ) as server:
        server.load(Total, inputs={"x": (np.float32, [-1])}, outputs={"total": (np.float32, [])}, config=GROUPS)
        # In real use the buffers hold the same values in different places. Here they differ, to show which is used.
        buffers = {"near": np.ones((1, 1000), np.float32), "far": ray.put(np.full((1, 1000), 2, np.float32))}
        for policies in (["near"], ["far"], ["near", "far"]):
            request = server.create_request("Total", trace=True)
            for policy in policies:
                request.add_input("x", buffers[policy], policy=policy)
            response = request.infer()
            print("+".join(policies), response["total"].item(), response.trace.instance, response.trace.node[:8])


if __name__ == "__main__":
    main()
