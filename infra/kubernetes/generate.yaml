# Bulk generation with the champion, on four GPUs. When it is run again, it keeps the texts that are up to date.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: keystitch-generate
spec:
  entrypoint: >-  # quoted, so that the head expands $STORE, and not the pod that submits
    sh -c 'keystitch generate $STORE/requests --out $STORE/texts --model models:/texts@champion
    --actors 4 --gpus 4 --precision bfloat16 --update'
  backoffLimit: 2  # a new try resumes the work of the last
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # its cores are for the driver
      template:
        spec:
          containers:
            - name: head
              image: keystitch
              envFrom:
                - configMapRef: {name: keystitch-environment}
                - secretRef: {name: keystitch}
              resources:
                limits: {cpu: 2, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: keystitch
                envFrom:
                  - configMapRef: {name: keystitch-environment}
                  - secretRef: {name: keystitch}
                resources:
                  limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
