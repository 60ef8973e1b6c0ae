# The student of `keystitch distil`: a 135M chat model, in under an hour on one core.
extends: e2e
name: distil
prepare:
  min_words: 1
  max_words: 400
  validation: 0.02
train:
  max_pair_tokens: 1024
decode:
  beam: 3
  keyword_credit: 2
  max_tokens: 512
