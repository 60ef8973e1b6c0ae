# Sentence summaries with t5-small, on two cores. Set identifier.trained to a model of the placement recipe.
name: summarization
task: summarization
method: dba  # as good as reseal here, and cheaper; see docs/relations.md
compare: [base, reseal]
prepare: {min_words: 1, deduplicate: true, validation: 200}
model:
  pretrained: google-t5/t5-small
  lora_rank: 16
  dropout: 0
train:
  batch_tokens: 512
  learning_rate: 2e-3
  warmup_steps: 15
  max_steps: 250
  validate_every_steps: 250
  validation_pairs: 100
predictor:
  train: {learning_rate: 1.5e-4, batch_tokens: 768, max_steps: null}
decode:
  beam: 8
  max_tokens: 48
  gate_strength: 0.5
