# shoal serve --host-policy-file configs/host_policies.yaml
# An instance group picks one with `host_policy: "NAME"`.

socket0:
  numa-node: 0
  cpu-cores: 0-7

half-gpu:
  gpus: 0.5
  accelerator-type: L4

large-memory:
  labels: {tier: large}
  cpus: 4
  memory: 16GiB
