# Every key is optional: see docs/configuration.md.

# The taints of your GPU MachineSets, unless their key is nvidia.com/gpu.
tolerate: ["nvidia-gpu-only:NoSchedule"]

pod:
  override:
    start_timeout: 900 # a CUDA image takes a while to pull
