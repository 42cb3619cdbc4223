apiVersion: v2
name: gpu-spawner
description: The permissions and configuration that gpu-spawner needs beside Zero to JupyterHub
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [jupyterhub, gpu]
