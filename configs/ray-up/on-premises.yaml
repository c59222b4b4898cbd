# From the root of a checkout: ray up configs/ray-up/on-premises.yaml
# Fill in the addresses, the user and the key. Each machine needs Python 3.11 or later, rsync and SSH access.
cluster_name: shoal

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: shoal
  # Ray copies it to the head, which logs in to the workers with it.
  ssh_private_key: ~/.ssh/shoal

file_mounts:
  ~/shoal: .
rsync_exclude: [.git, .venv, .peers]

setup_commands:
  - python3 -m venv ~/shoal-env
  - cd ~/shoal && ~/shoal-env/bin/pip install --constraint constraints.txt '.[onnx,s3]'
  - grep -q shoal-env ~/.profile || echo 'export PATH=~/shoal-env/bin:$PATH' >> ~/.profile

head_start_ray_commands:
  - ray stop
  # Version 2 of Ray's autoscaler counts the head as one of the workers, and so leaves a machine out.
  - >-
    cd ~/shoal && ulimit -n $(ulimit -Hn) && RAY_worker_niceness=0 RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
  - cd ~/shoal && serve deploy configs/serve.yaml

worker_start_ray_commands:
  - ray stop
  - cd ~/shoal && ulimit -n $(ulimit -Hn) && RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
