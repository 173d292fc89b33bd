# The starter cascade on one GPU. Build docker/cuda.Dockerfile, push the image to your registry, and set `image` below.
#
#   kubectl create secret generic omnirt --from-literal=api-key=KEY
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: omnirt
spec:
  replicas: 1
  # A rolling update needs a spare GPU, and a cache that two nodes can mount (ReadWriteMany).
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: omnirt}
  template:
    metadata:
      labels: {app: omnirt}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 75 # preStop, --drain-timeout, and 10 s to stop the workers
      containers:
        - name: omnirt
          image: omnirt-cuda # On Ascend: omnirt-npu, with --device=npu.
          # Use `args`, because `command` would replace the entry point that sets up CANN in the Ascend image.
          # For a web app on another origin, add --allowed-origin=https://app.example.
          args: [omnirt, serve, --device=cuda, --host=0.0.0.0, --port=8000, --log-format=json, --drain-timeout=60]
          env:
            - name: OMNIRT_API_KEY
              valueFrom:
                secretKeyRef: {name: omnirt, key: api-key}
            # For tracing, build the image with EXTRAS=voice,cuda,otel and add:
            # - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://otel-collector:4318"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1 # On Ascend: huawei.com/Ascend910
          # Covers imports and memory planning. While it downloads and loads, the server is live but not ready.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            # SIGTERM refuses new work at once, so the Service must have stopped sending it by then.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}
            - {name: cache, mountPath: /root/.local/share, subPath: data} # stored voices and video jobs
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: omnirt-cache}
        # The default /dev/shm has only 64 MiB. Shared memory counts against the memory limit.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: omnirt-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: omnirt
spec:
  selector: {app: omnirt}
  ports:
    - {name: http, port: 8000, targetPort: http}
