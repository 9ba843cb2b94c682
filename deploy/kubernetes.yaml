# Checked against Kubernetes' schemas, but not yet applied, and its image is not yet built.
# It needs a claim `hub-cache` that holds the model, and a secret `graftwork` with an `api-key`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graftwork
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: graftwork}
  template:
    metadata:
      labels: {app.kubernetes.io/name: graftwork}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # More than the pause below and --drain-timeout together.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: graftwork:cuda
          args:
            - --model-path=HuggingFaceTB/SmolLM2-135M-Instruct
            - --drain-timeout=60
            - --enable-metrics
          env:
            - {name: HF_HUB_CACHE, value: /hub}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - name: GRAFTWORK_API_KEY
              valueFrom:
                secretKeyRef: {name: graftwork, key: api-key}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Fifteen minutes to load the weights and compile the kernels.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Go on accepting requests until the Service has stopped sending them.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: hub, mountPath: /hub, readOnly: true}
            - {name: cache, mountPath: /var/cache/graftwork}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: hub
          persistentVolumeClaim: {claimName: hub-cache, readOnly: true}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: graftwork
spec:
  selector: {app.kubernetes.io/name: graftwork}
  ports:
    - {name: http, port: 30000, targetPort: http}
