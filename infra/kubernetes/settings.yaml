# What the three jobs share. They also read the keys of the store and of MLflow from a secret that you create:
#   kubectl create secret generic keystitch --from-env-file=credentials.env
apiVersion: v1
kind: ConfigMap
metadata:
  name: keystitch-environment
data:
  MLFLOW_TRACKING_URI: http://mlflow:5000
  AWS_DEFAULT_REGION: us-east-1
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: keystitch-recipe
data:
  recipe.yaml: |
    name: texts
    corpus: s3://keystitch/corpus
    prepare: {deduplicate: true, test: 1000, validation: 1000}
    model: {pretrained: google-t5/t5-base}
    train: {batch_tokens: 8192, learning_rate: 3e-4, warmup_steps: 500, epochs: 2}
