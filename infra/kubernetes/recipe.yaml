# Mounted in the jobs that train. Their commands add the corpus.
name: texts
prepare: {deduplicate: true, test: 1000, validation: 1000}
model: {pretrained: HuggingFaceTB/SmolLM2-1.7B-Instruct, dropout: 0}
train:
  sharding: fsdp  # the weights, gradients and optimiser state take 27 GB, which the GPUs divide among them
  activation_checkpointing: true
  batch_tokens: 8192
  learning_rate: 2e-5
  warmup_steps: 100
