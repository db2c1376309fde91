# Rota's server, in the namespace "rota". docs/admin/database.md has the two Secrets that it needs, and the first steps.
apiVersion: v1
kind: ServiceAccount
metadata: {name: rota, namespace: rota}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: rota, namespace: rota}
data:
  config.toml: |
    [local]
    enabled = false  # a job in this pod would be beside the server's secrets

    [server]
    shared = true
    listen = "0.0.0.0:8470"
    tls_certificate = "/etc/rota/tls/tls.crt"
    tls_key = "/etc/rota/tls/tls.key"
    default_pool = "cluster"
---
# Jobs' logs, shipped folders and outputs are files, so the database does not replace this.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: rota, namespace: rota}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: rota, namespace: rota}
spec:
  # A database has one server, so a new pod could never become ready beside the old one.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: rota-server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: rota-server}
    spec:
      serviceAccountName: rota
      enableServiceLinks: false  # they would be variables whose names begin with ROTA_
      containers:
        - name: server
          image: registry.example.com/rota:latest  # yours, built from deploy/Dockerfile
          env:
            - name: ROTA_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: rota-database, key: url}
          ports:
            - {name: https, containerPort: 8470}
          # These ask the server and not its database: a restart in an outage would only drop what waits to be saved.
          startupProbe:
            exec: {command: [rota, server, status]}
            periodSeconds: 3
            timeoutSeconds: 15
            failureThreshold: 200
          livenessProbe:
            exec: {command: [rota, server, status]}
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 4
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            runAsUser: 0  # as a shared server must
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [CHOWN]  # to give people their workspaces
          volumeMounts:
            - {name: home, mountPath: /var/lib/rota}
            - {name: config, mountPath: /var/lib/rota/config.toml, subPath: config.toml, readOnly: true}
            - {name: tls, mountPath: /etc/rota/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: rota}}
        - {name: config, configMap: {name: rota}}
        - {name: tls, secret: {secretName: rota-tls, defaultMode: 0400}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: rota, namespace: rota}
spec:
  selector: {app.kubernetes.io/name: rota-server}
  ports:
    - {name: https, port: 8470, targetPort: https}
