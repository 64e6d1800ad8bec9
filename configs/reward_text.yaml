# A private linear head on a frozen text encoder, from data.path=pairs.jsonl
method: reward
reward:
  backbone: sentence-transformers/all-MiniLM-L6-v2
  depth: 0.5
  max_length: 512
  weight_decay: 0.03
privacy:
  epsilon: 2
  clip: 3
