# What the chart makes by default, without Helm: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: jupyterhub
labels:
  - pairs: {app.kubernetes.io/name: gpu-spawner}
resources: [rbac.yaml]
configMapGenerator:
  - name: gpu-spawner
    files: [gpu_config.yaml]
    options:
      disableNameSuffixHash: true # the hub's Deployment, which names it, is not in this tree
transformers: [../for-namespace]
