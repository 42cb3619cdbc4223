# For `oc apply -k` or an Argo CD Application: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: jupyterhub # the hub's project
resources: [../base]
commonAnnotations:
  argocd.argoproj.io/sync-wave: "-1" # before the hub, if one Application has both
configMapGenerator:
  - name: gpu-spawner
    behavior: replace
    files: [gpu_config.yaml]
    options:
      disableNameSuffixHash: true
transformers: [../for-namespace]
