# From the repository's root:
#   docker build -f helm/images/hub.Dockerfile -t REGISTRY/gpu-hub:TAG .
# BASE is the hub image that you run now. This one's tag is the version of the Zero to JupyterHub chart.
ARG BASE=quay.io/jupyterhub/k8s-hub:4.4.0
FROM ${BASE}

USER root
# The base's packages stay at the versions that it was tested with.
# A hub has no use for the JupyterLab panel, whose build needs Node.
RUN --mount=type=bind,target=/tmp/source,rw \
    pip list --format=freeze --exclude gpu-spawner > /tmp/source/installed.txt && \
    SKIP_JUPYTER_BUILDER=1 pip install --no-cache-dir --constraint /tmp/source/installed.txt "/tmp/source[hub]"
# OpenShift runs an image as any user, in group 0.
RUN chgrp 0 /srv/jupyterhub && chmod g=u /srv/jupyterhub

# A number, or Kubernetes cannot tell that it is not root.
USER 1000
