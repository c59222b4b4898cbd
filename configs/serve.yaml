# serve deploy configs/serve.yaml

# The routers listen themselves, and Serve's proxy would take port 8000.
proxy_location: Disabled

applications:
  - name: shoal
    import_path: shoal.app:build
    route_prefix: null
    # The settings of `shoal serve`, with underscores. docs/deploying/serve.md lists the exceptions.
    args:
      # A path on the head node, or a URL such as s3://bucket/models.
      model_repository: configs/models
      http_address: 0.0.0.0
      grpc_address: 0.0.0.0
      metrics_address: 0.0.0.0
      # A router keeps its node alive, so the nodes that the autoscaler adds get none.
      router_placement: each
      router_label: pool=!on-demand
      host_policies:
        large-memory: {labels: {tier: large}, cpus: 4, memory: 16GiB}
