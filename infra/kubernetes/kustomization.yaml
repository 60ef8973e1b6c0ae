# Set the image, the store and the tracking address here, or in an overlay. Keep the jobs that you want. Then:
#   kubectl create secret generic keystitch --from-env-file=credentials.env   # the keys of the store and of MLflow
#   kubectl apply -k infra/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - train.yaml
  - retrain.yaml
  - generate.yaml
images:
  - {name: keystitch, newName: keystitch, newTag: cuda}
configMapGenerator:
  - name: keystitch-environment
    literals:
      - STORE=s3://keystitch
      - MLFLOW_TRACKING_URI=http://mlflow:5000
      - AWS_DEFAULT_REGION=us-east-1
  - name: keystitch-recipe
    files: [recipe.yaml]
generatorOptions:
  disableNameSuffixHash: true  # kustomize does not know where KubeRay's kinds name a ConfigMap
