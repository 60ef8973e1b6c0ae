# Prepare on Flink, through Beam's Flink job server. Add `extends:` with your own recipe.
# Beside each task manager, run the Dockerfile's `beam` target with --worker_pool and the keys of the object store.
beam_options:
  - --runner=PortableRunner
  - --job_endpoint=beam-job-server:8099
  - --artifact_endpoint=beam-job-server:8098
  - --environment_type=EXTERNAL
  - --environment_config=localhost:50000
  - --sdk_location=container
  - --parallelism=16
  - --sdk_worker_parallelism=0
