"""What a job runs on: Ray, MLflow, the console and the machine."""
