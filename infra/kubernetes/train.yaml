# Every stage in two pods: prepare on their 32 cores, and sharded training on their eight GPUs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: keystitch-train
spec:
  entrypoint: >-  # quoted, so that the head expands $STORE, and not the pod that submits
    sh -c 'keystitch run /etc/keystitch/recipe.yaml --set corpus=$STORE/corpus --out $STORE/runs/texts
    --set train.workers=8 --set train.device=cuda --set generate.engine=ray'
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
              volumeMounts:
                - {name: recipe, mountPath: /etc/keystitch}
          volumes:
            - name: recipe
              configMap: {name: keystitch-recipe}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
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
                  limits: {cpu: 16, memory: 64Gi, nvidia.com/gpu: 4}
