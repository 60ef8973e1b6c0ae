# Prepare on Dataflow. Fill in the capitals, add `extends:` with your own recipe, and keep corpus and output on gs://.
# The machine that submits needs `apache-beam[gcp]`. The image is the Dockerfile's `beam` target, built with
# `--build-arg BEAM_USER=0`, since Dataflow mounts folders that only root may write to.
beam_options:
  - --runner=DataflowRunner
  - --project=PROJECT
  - --region=REGION
  - --temp_location=gs://BUCKET/beam
  - --sdk_container_image=REGISTRY/keystitch:beam
  - --sdk_location=container
  # A shard is seconds of work but a few bytes of input, so autoscaling would see no backlog.
  - --autoscaling_algorithm=NONE
  - --num_workers=8
  - --number_of_worker_harness_threads=1
