# Runs a Rankwire program as an Indexed Job, one rank in each pod. Set the image and the command, then:
#
#     kubectl create secret generic solver --from-literal=secret="$(openssl rand -hex 32)"
#     kubectl apply -f deploy/kubernetes-job.yaml
#
# It needs Kubernetes 1.27 or later.

# Gives rank 0's pod the name solver-0.solver.
apiVersion: v1
kind: Service
metadata:
  name: solver
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: solver
---
apiVersion: batch/v1
kind: Job
metadata:
  name: solver
spec:
  completionMode: Indexed
  # These two and RANKWIRE_SIZE must be equal, since all ranks run at once.
  completions: 4
  parallelism: 4
  # A replacement pod cannot join a job that has formed.
  backoffLimit: 0
  template:
    spec:
      subdomain: solver
      restartPolicy: Never
      containers:
        - name: rank
          image: registry.example.com/solver:1.0
          command: ["/usr/local/bin/solver"]
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
          env:
            - name: RANKWIRE_SIZE
              value: "4"
            - name: RANKWIRE_ROOT
              value: solver-0.solver:29500
            # Pods may be scheduled, and their images pulled, minutes apart.
            - name: RANKWIRE_JOIN_TIMEOUT
              value: 10m
            - name: RANKWIRE_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: RANKWIRE_SECRET
              valueFrom:
                secretKeyRef:
                  name: solver
                  key: secret
