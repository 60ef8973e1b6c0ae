# A round of retraining every Monday at 03:00 UTC. KubeRay needs its RayCronJob feature turned on.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: keystitch-retrain
spec:
  schedule: "0 3 * * 1"
  timeZone: UTC
  jobTemplate:
    entrypoint: >-  # quoted, so that the head expands $STORE, and not the pod that submits
      sh -c 'keystitch retrain /etc/keystitch/recipe.yaml --set corpus=$STORE/corpus --out $STORE/series/texts
      --set train.workers=4 --set train.device=cuda --set generate.engine=ray'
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
          replicas: 1
          minReplicas: 1
          maxReplicas: 1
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
