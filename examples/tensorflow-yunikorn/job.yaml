# Four TensorFlow runs at once, each on a share of a time-sliced GPU, in a YuniKorn queue. In this folder:
#
#   gpu-spawner inject job.yaml --mode shared --config gpu_config.yaml | kubectl apply -f -
apiVersion: batch/v1
kind: Job
metadata:
  name: learning-rates
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: tensorflow/tensorflow:2.18.0-gpu
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits:
              memory: 3Gi
          command:
            - python
            - -c
            - |
              import os
              import tensorflow as tf

              if not tf.config.list_physical_devices("GPU"):
                  raise SystemExit("TensorFlow sees no GPU")
              rate = 10 ** -(1 + int(os.environ["JOB_COMPLETION_INDEX"]))
              points = tf.random.normal((8192, 32))
              labels = tf.argmax(points[:, :4], axis=1)
              model = tf.keras.Sequential([tf.keras.layers.Dense(256, "relu"), tf.keras.layers.Dense(4)])
              loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
              model.compile(tf.keras.optimizers.Adam(rate), loss)
              history = model.fit(points, labels, batch_size=256, epochs=20, verbose=0).history
              print(f"rate {rate}: loss {history['loss'][-1]:.3f} on a {os.environ['GPU_SPAWNER_MODEL']}")
