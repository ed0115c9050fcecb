# For the Dask Kubernetes operator. Needs the secret dask-rff-tls and a ReadWriteMany claim
# dask-rff-data. Set `image` to where you pushed the Dockerfile's image.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dask-rff
spec:
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      securityContext: &pod {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      volumes: &volumes
        - {name: tls, secret: {secretName: dask-rff-tls, defaultMode: 288}} # 0440
        - {name: data, persistentVolumeClaim: {claimName: dask-rff-data}}
      containers:
        - name: worker
          image: &image registry.example.com/dask-rff:0.4.0
          # The address that the operator injects is tcp://, so the TLS one is given.
          args: [dask, worker, "tls://dask-rff-scheduler:8786", --name, $(DASK_WORKER_NAME), --no-dashboard]
          securityContext: &container {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts: &mounts
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: data, mountPath: /data}
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: *pod
      volumes: *volumes
      containers:
        - name: scheduler
          image: *image
          args: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, ":8787"]
          securityContext: *container
          resources:
            requests: {cpu: "1", memory: 4Gi}
          volumeMounts: *mounts
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: dask-rff
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
