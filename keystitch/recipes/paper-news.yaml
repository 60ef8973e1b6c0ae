# The IPS paper on News Crawl 2018, with the same model.
extends: paper-one-billion-word
name: ips-news
prepare:
  min_words: 10
  max_words: 100
  train: 5_000_000
  validation: 50_000
  test: 5_000
