# Zero to JupyterHub under OpenShift's restricted-v2 constraint, which gives each namespace its own user ids.
# A null removes that chart's default. Give this to Helm after values.yaml and before your own values.
hub:
  podSecurityContext: {fsGroup: null}
  containerSecurityContext: &any-user {runAsUser: null, runAsGroup: null}
  config:
    KubeSpawner:
      # OpenShift would fill these in. Written out, they also meet Kubernetes' `restricted` standard.
      container_security_context:
        runAsNonRoot: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}

proxy:
  chp: {containerSecurityContext: *any-user}
  traefik: {containerSecurityContext: *any-user}
  secretSync: {containerSecurityContext: *any-user}

singleuser:
  uid: null
  fsGid: null
  # It needs a privileged container. The chart's NetworkPolicy blocks the same address.
  cloudMetadata: {blockWithIptables: false}
  networkPolicy:
    egress: # the chart allows DNS on port 53, and OpenShift's answers on 5353
      - to:
          - namespaceSelector:
              matchLabels: {kubernetes.io/metadata.name: openshift-dns}
        ports: [{port: 5353, protocol: UDP}, {port: 5353, protocol: TCP}]

scheduling:
  userScheduler:
    enabled: false # it needs a ClusterRole that can bind any pod
    containerSecurityContext: *any-user
  userPlaceholder: {containerSecurityContext: *any-user}

prePuller:
  containerSecurityContext: *any-user
  hook: {containerSecurityContext: *any-user}
  pause: {containerSecurityContext: *any-user}
