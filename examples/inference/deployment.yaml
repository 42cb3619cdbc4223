# A language model served from A100s that notebooks cannot take. In this folder:
#
#   gpu-spawner reserve inference --model A100 --gpus 2 --config gpu_config.yaml
#   gpu-spawner inject deployment.yaml --model A100 --reservation inference --config gpu_config.yaml | kubectl apply -f -
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 2
  strategy:
    # The default starts a new pod first, for which a full reservation has no GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app: inference
  template:
    metadata:
      labels:
        app: inference
    spec:
      containers:
        - name: server
          image: vllm/vllm-openai:v0.10.1
          args: [--model, Qwen/Qwen2.5-7B-Instruct, --port, "8000"]
          env:
            # OpenShift runs it as a user who has no home.
            - {name: HOME, value: /cache}
            - {name: USER, value: inference}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests:
              cpu: "4"
              memory: 24Gi
            limits:
              memory: 24Gi
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: inference
spec:
  selector:
    app: inference
  ports:
    - {name: http, port: 80, targetPort: http}
