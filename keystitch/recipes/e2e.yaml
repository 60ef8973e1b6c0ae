# A 135M chat model learns to write from facts. Give it E2E NLG, or a table of your own, with --set corpus=PATH.
name: e2e
task: instructions
prepare:
  deduplicate: true
  free_order_share: 0.5
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
  dropout: 0
train:
  engine: local
  pack: true
  batch_tokens: 512
  learning_rate: 1.5e-3
  warmup_steps: 15
  epochs: 3
  max_steps: 320
  validate_every_steps: 160
  validation_pairs: 100
  checkpoint_every_steps: 20
decode:
  beam: 1
  keyword_credit: 0
