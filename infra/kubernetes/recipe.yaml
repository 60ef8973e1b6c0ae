# Mounted in the jobs that train. Their commands add the corpus.
name: texts
prepare: {deduplicate: true, test: 1000, validation: 1000}
model: {pretrained: google-t5/t5-base}
train: {batch_tokens: 8192, learning_rate: 3e-4, warmup_steps: 500, epochs: 2}
