# All that Rota may do in a Kubernetes cluster. Give this to `kubectl apply -f -`.
apiVersion: v1
kind: Namespace
metadata: {name: "$namespace"}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: rota, namespace: "$namespace"}
---
# Running jobs and keeping volumes, in this namespace alone. Files, logs and signals pass through a forwarded port.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: rota, namespace: "$namespace"}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [create, get]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create, get, update, delete]}
  - {apiGroups: [""], resources: [secrets], verbs: [create, delete]}  # for pulling images; it can read none
  - {apiGroups: [""], resources: [limitranges], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: rota, namespace: "$namespace"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rota}
subjects: [{kind: ServiceAccount, name: rota, namespace: "$namespace"}]
---
# Seeing what the nodes have, and how much of that other tenants hold, and which nodes a volume's disk can reach.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "rota-$namespace"}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "rota-$namespace"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "rota-$namespace"}
subjects: [{kind: ServiceAccount, name: rota, namespace: "$namespace"}]
