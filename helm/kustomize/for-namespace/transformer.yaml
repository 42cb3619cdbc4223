# Kustomize's `namespace` leaves alone a binding's subject, and the cluster-scoped names that two hubs would share.
apiVersion: builtin
kind: ReplacementTransformer
metadata:
  name: for-namespace
replacements:
  - source: {kind: ConfigMap, name: gpu-spawner, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ClusterRoleBinding, labelSelector: app.kubernetes.io/name=gpu-spawner}
        fieldPaths: [subjects.0.namespace]
      - select: {kind: ClusterRoleBinding, labelSelector: app.kubernetes.io/name=gpu-spawner}
        fieldPaths: [metadata.name, roleRef.name]
        options: {delimiter: ".", index: 1}
      - select: {kind: ClusterRole, labelSelector: app.kubernetes.io/name=gpu-spawner}
        fieldPaths: [metadata.name]
        options: {delimiter: ".", index: 1}
