# Every overlay that sets `namespace` lists this folder under `transformers`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [transformer.yaml]
