corpus: corpus.txt
decode:
  beam: 2
  max_tokens: 4
evaluate:
  language_model: null
model:
  pretrained: null
  scratch:
    feed_forward_width: 4
    heads: 1
    layers: 1
    vocabulary_size: 300
    width: 4
name: stored
retrain:
  folder: series
  held_out_share: 0.2
train:
  batch_tokens: 256
  engine: local
  epochs: 100
  learning_rate: 0.05
  max_steps: 8
  warmup_steps: 1
