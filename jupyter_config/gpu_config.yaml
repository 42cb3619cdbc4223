# Every key is optional: see docs/configuration.md.
tolerate: ["nvidia-gpu=server:NoSchedule"]

pod:
  shm_size: 8Gi
  override:
    image: quay.io/jupyter/pytorch-notebook:cuda12-latest
    start_timeout: 600 # CUDA images take a while to pull

models:
  A100:
    description: For training
    override: {mem_guarantee: 32G}
  T4:
    description: For inference and courses
