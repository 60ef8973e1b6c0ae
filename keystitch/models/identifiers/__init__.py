"""The networks that find relations in text, and choose which to keep. Training and decoding share them."""
