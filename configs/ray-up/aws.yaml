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
  worker_image: rayproject/ray:2.61.0-py311-gpu
  container_name: shoal

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  # Ray adds a node of a type when an instance waits for what the type has, so host policies drive this.
  large:
    min_workers: 0
    max_workers: 4
    resources: {}
    labels: {tier: large}
    node_config:
      InstanceType: m6i.4xlarge
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6.xlarge
      BlockDeviceMappings: *disk

file_mounts:
  ~/shoal: .
rsync_exclude: [.git, .venv, .peers]

setup_commands:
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
