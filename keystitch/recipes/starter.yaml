# The model that ships in the wheel. docs/starter-model.md names its corpus and gives the command.
name: starter
method: single-pass
prepare:
  deduplicate: true
  min_words: 6
  max_words: 40
  whole_sentences: true
  test: 1000
  validation: 500
  length_hint_share: 0.7
  free_order_share: 0.25
  keywords: {rate: 0.17, rate_spread: 1.8, max_count: 8, max_words: 3, phrase_share: 0.15}
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  lora_rank: 8
  dropout: 0
train:
  batch_tokens: 512
  learning_rate: 1.5e-3
  warmup_steps: 20
  max_cpu_minutes: 90
  validate_every_steps: 200
  validation_pairs: 100
  checkpoint_every_steps: 50
decode:
  whole_sentences: true
  one_sentence: true  # second sentences are filler
  figure_penalty: 1  # so are made-up years and counts
  discourage: [according to]  # or a quarter of the texts begin with it
  discourage_penalty: 4
  words_per_keyword: 6.7
  length_penalty: 0.4
  shortfall_penalty: 1.5
  beam: 10
  keyword_banks: true  # or keywords stand side by side, with no words to join them
  keyword_credit: 2
  no_repeat_words: 3
  repetition_penalty: 2  # or a word comes back without sense
  max_tokens: 64
  beam_margin: 8
