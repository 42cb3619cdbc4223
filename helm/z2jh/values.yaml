# Turns gpu-spawner on in Zero to JupyterHub: see docs/install.md.
# Give it to Helm before your own values, which set hub.image to one built from helm/images/hub.Dockerfile.
# Helm replaces lists: if your values have one of the three lists here, copy these items into it.
hub:
  extraVolumes:
    - name: gpu-spawner
      configMap:
        name: gpu-spawner
  extraVolumeMounts:
    # Mount the whole folder. Kubernetes never updates a file that is mounted with subPath.
    - name: gpu-spawner
      mountPath: /etc/gpu-spawner
      readOnly: true
  extraConfig:
    # Entries run in the order of their names, and this one must be last.
    zzzz-gpu-spawner: |
      import gpu_spawner

      c.GPUSpawner.gpu_config = "/etc/gpu-spawner/gpu_config.yaml"
      gpu_spawner.configure(c)

prePuller:
  # These let the image pullers onto GPU nodes. Add the taints that your gpu_config tolerates.
  extraTolerations:
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: amd.com/gpu, operator: Exists}
    - {key: gpu.intel.com/i915, operator: Exists}
    - {key: gpu.intel.com/xe, operator: Exists}
    - {key: sku, operator: Equal, value: gpu}
