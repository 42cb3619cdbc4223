# Running servers, cut to what gpu-spawner reads and writes.
exclusive:
  metadata:
    name: jupyter-ada--train
    labels: {component: singleuser-server, gpu-spawner/gpu: "true"}
    annotations:
      hub.jupyter.org/username: ada
      hub.jupyter.org/servername: train
      gpu-spawner/claim: 5f0c1d2e
      gpu-spawner/groups: '["ml", "\u00e9quipe"]'
      gpu-spawner/grant: >-
        {"version": 1, "model": "A100-SXM4-40GB", "mode": "exclusive", "mig_profile": null,
        "memory_gb": 40, "shared": false, "resource": "nvidia.com/gpu", "count": 2}
  spec:
    nodeName: a100
    containers:
      - name: notebook
        resources: {requests: {nvidia.com/gpu: "2"}, limits: {nvidia.com/gpu: "2"}}
        env:
          - {name: GPU_SPAWNER_MODEL, value: A100-SXM4-40GB}
          - {name: GPU_SPAWNER_MODE, value: exclusive}
          - {name: GPU_SPAWNER_MEMORY_GB, value: "40"}
          - {name: GPU_SPAWNER_SHARED, value: "false"}
          - {name: GPU_SPAWNER_RESOURCE, value: nvidia.com/gpu}
          - {name: GPU_SPAWNER_COUNT, value: "2"}

slice:
  metadata:
    name: jupyter-bob
    labels: {component: singleuser-server, gpu-spawner/gpu: "true"}
    annotations:
      hub.jupyter.org/username: bob
      gpu-spawner/claim: 6a1b2c3d
      gpu-spawner/groups: "[]"
      gpu-spawner/grant: >-
        {"version": 1, "model": "A100-SXM4-40GB", "mode": "mig", "mig_profile": "2g.10gb",
        "memory_gb": 10, "shared": false, "resource": "nvidia.com/mig-2g.10gb", "count": 1}
  spec:
    nodeName: divided
    containers:
      - name: notebook
        resources: {requests: {nvidia.com/mig-2g.10gb: "1"}, limits: {nvidia.com/mig-2g.10gb: "1"}}
        env:
          - {name: GPU_SPAWNER_MODEL, value: A100-SXM4-40GB}
          - {name: GPU_SPAWNER_MODE, value: mig}
          - {name: GPU_SPAWNER_MIG_PROFILE, value: 2g.10gb}
          - {name: GPU_SPAWNER_MEMORY_GB, value: "10"}
          - {name: GPU_SPAWNER_SHARED, value: "false"}
          - {name: GPU_SPAWNER_RESOURCE, value: nvidia.com/mig-2g.10gb}
          - {name: GPU_SPAWNER_COUNT, value: "1"}

dra:
  metadata:
    name: jupyter-cy
    labels: {component: singleuser-server, gpu-spawner/gpu: "true"}
    annotations:
      hub.jupyter.org/username: cy
      gpu-spawner/claim: 7b2c3d4e
      gpu-spawner/groups: '["ml"]'
      gpu-spawner/grant: >-
        {"version": 1, "model": "L4", "mode": "exclusive", "mig_profile": null,
        "memory_gb": 24, "shared": false, "resource": "gpu.nvidia.com/nvidia-l4", "count": 1}
  spec:
    nodeName: mixed
    resourceClaims: [{name: gpu-spawner, resourceClaimName: gpu-spawner-7b2c3d4e}]
    containers:
      - name: notebook
        resources: {claims: [{name: gpu-spawner}]}
        env:
          - {name: GPU_SPAWNER_MODEL, value: L4}
          - {name: GPU_SPAWNER_MODE, value: exclusive}
          - {name: GPU_SPAWNER_MEMORY_GB, value: "24"}
          - {name: GPU_SPAWNER_SHARED, value: "false"}
          - {name: GPU_SPAWNER_RESOURCE, value: gpu.nvidia.com/nvidia-l4}
          - {name: GPU_SPAWNER_COUNT, value: "1"}

# A profile asked for this GPU itself, and could reach more than one model.
profile:
  metadata:
    name: jupyter-dee
    labels: {component: singleuser-server, gpu-spawner/gpu: "true"}
    annotations:
      hub.jupyter.org/username: dee
      gpu-spawner/claim: 8c3d4e5f
      gpu-spawner/groups: "[]"
      gpu-spawner/grant: >-
        {"version": 1, "model": null, "mode": null, "mig_profile": null,
        "memory_gb": null, "shared": false, "resource": "nvidia.com/gpu", "count": 1}
  spec:
    nodeName: a100
    containers:
      - name: notebook
        resources: {limits: {nvidia.com/gpu: "1"}}
        env:
          - {name: GPU_SPAWNER_SHARED, value: "false"}
          - {name: GPU_SPAWNER_RESOURCE, value: nvidia.com/gpu}
          - {name: GPU_SPAWNER_COUNT, value: "1"}
