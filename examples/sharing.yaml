# A gpu_config that time-slices two kinds of card. See docs/sharing.md.
#   gpu-spawner sharing --config examples/sharing.yaml --namespace nvidia
sharing:
  - name: a100-40gb
    model: A100 40GB
    strategy: time-slicing
    replicas: {gpu: 8, mig-1g.5gb: 2, mig-2g.10gb: 2, mig-3g.20gb: 3, mig-7g.40gb: 7}
  - name: rtx-3070
    model: RTX-3070
    strategy: time-slicing
    replicas: {gpu: 8}
