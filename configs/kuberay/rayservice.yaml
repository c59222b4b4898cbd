# For KubeRay 1.7. Push the images of the Dockerfile beside this file, and name them below.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: shoal
spec:
  serveConfigV2: |
    proxy_location: Disabled
    applications:
      - name: shoal
        import_path: shoal.app:build
        route_prefix: null
        args:
          model_repository: /models
          http_address: 0.0.0.0
          grpc_address: 0.0.0.0
          metrics_address: 0.0.0.0
          # Without these files the application fails to deploy, so the ports never open unprotected.
          token_file: /etc/shoal/token
          admin_token_file: /etc/shoal/admin-token
          # Conversations cross to the next cluster through it. Its password is in the head's environment.
          journal: redis://redis:6379
          router_placement: each
          router_label: pool=cpu
          # The application is not RUNNING until this many pods have a router.
          routers: 2
          # Both are longer than the readiness probe takes to notice a change.
          ready_delay_secs: 8
          drain_delay_secs: 8
          host_policies:
            # Instances without a policy of their own stay off the head and the GPU pods.
            cpu: {labels: {pool: cpu}}
            gpu: {gpus: 1}

  excludeHeadPodFromServeSvc: true
  # Open connections stay on the old cluster for this long, and so may streams.
  rayClusterDeletionDelaySeconds: 600

  # Target ports go by name, and only the pods that run routers have ports of these names. That keeps
  # every other pod out of the Service. The head must not declare `serve`, or its number would win.
  serveService:
    metadata:
      name: shoal
    spec:
      ports:
        - {name: serve, port: 8000, targetPort: serve, appProtocol: http}
        - {name: serve-grpc, port: 8001, targetPort: serve-grpc, appProtocol: kubernetes.io/h2c}

  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    gcsFaultToleranceOptions:
      redisAddress: redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: redis, key: password}

    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: shoal:0.1.0
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              env:
                - name: SHOAL_JOURNAL_PASSWORD
                  valueFrom:
                    secretKeyRef: {name: redis, key: password}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              # Serve may build the application, and so read the tokens, on any pod.
              volumeMounts:
                - {name: tokens, mountPath: /etc/shoal, readOnly: true}
          volumes:
            - {name: tokens, secret: {secretName: shoal-tokens}}

    workerGroupSpecs:
      # Routers and CPU instances. KubeRay's own readiness probe asks the router for /-/healthz.
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {pool: cpu}
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 90
            containers:
              - name: ray
                image: shoal:0.1.0
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 8001}
                  - {name: shoal-metrics, containerPort: 8002}
                env:
                  # A router may need 75 s to stop, and Ray gives a deleted pod 30 by default.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "80"}
                resources:
                  limits: {cpu: "8", memory: 16Gi}
                volumeMounts:
                  - {name: tokens, mountPath: /etc/shoal, readOnly: true}
            volumes:
              - {name: tokens, secret: {secretName: shoal-tokens}}

      # Added on demand, for instance groups with `host_policy: "gpu"`.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        labels: {pool: gpu}
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 90
            containers:
              - name: ray
                image: shoal:0.1.0-gpu
                env:
                  # An instance serves on a deleted pod until its successor is ready, or this time is up.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "80"}
                # No router runs here, so KubeRay's own probe would never pass.
                readinessProbe:
                  exec:
                    command: [bash, -c, "wget -qO- -T 2 http://localhost:52365/api/local_raylet_healthz | grep success"]
                  periodSeconds: 5
                  timeoutSeconds: 3
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: tokens, mountPath: /etc/shoal, readOnly: true}
            volumes:
              - {name: tokens, secret: {secretName: shoal-tokens}}
