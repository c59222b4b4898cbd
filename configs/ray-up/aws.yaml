# From the root of a checkout: ray up configs/ray-up/aws.yaml
# The security group that Ray makes admits only SSH. Open ports 8000 and 8001 to your clients yourself.
cluster_name: shoal
max_workers: 8

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: shoal

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      # The latest of AWS's images with Docker and NVIDIA's driver. Ray's default is from Ubuntu 18.04.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  # Ray adds a node of a type when an instance waits for what the type has, so host policies drive this.
  large:
    min_workers: 0
    max_workers: 4
    resources: {}
    labels: {pool: on-demand, tier: large}
    node_config:
      InstanceType: m6i.4xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    labels: {pool: on-demand, ray.io/accelerator-type: L4}
    docker: {worker_image: "rayproject/ray:2.61.0-py311-gpu"}
    worker_setup_commands:
      - cd ~/shoal && pip install --constraint constraints.txt '.[onnx-gpu,torch,s3]'
    node_config:
      InstanceType: g6.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/shoal: .
rsync_exclude: [.git, .venv, .peers]

# ONNX Runtime's builds for the CPU and the GPU overwrite each other, so no command runs on every node.
setup_commands: []
head_setup_commands:
  - cd ~/shoal && pip install --constraint constraints.txt '.[onnx,s3]' boto3
worker_setup_commands:
  - cd ~/shoal && pip install --constraint constraints.txt '.[onnx,s3]'

head_start_ray_commands:
  - ray stop
  - >-
    cd ~/shoal && ulimit -n 65536 && RAY_worker_niceness=0
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
  - cd ~/shoal && serve deploy configs/serve.yaml

worker_start_ray_commands:
  - ray stop
  - cd ~/shoal && ulimit -n 65536 && RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
