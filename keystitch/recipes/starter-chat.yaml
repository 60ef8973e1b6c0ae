# A general writer that takes an instruction and a source. docs/starter-model.md names its corpus and gives the command.
name: starter-chat
task: instructions
prepare:
  deduplicate: true
  test: 60
  validation: 150
  length_hint_share: 0.25
  free_order_share: 0.4
  keywords: {rate: 0.17, rate_spread: 1.8, max_count: 8, max_words: 3, phrase_share: 0.15}
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 8
  dropout: 0
train:
  engine: local
  pack: true
  batch_tokens: 512
  learning_rate: 1.5e-3
  warmup_steps: 15
  validate_every_steps: 100
  validation_pairs: 150
  checkpoint_every_steps: 20
decode: {beam: 4, max_marks: 6}
