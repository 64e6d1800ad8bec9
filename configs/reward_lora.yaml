# A text model fine-tuned privately with LoRA, from data.path=pairs.jsonl
method: reward
steps: 40
batch_size: 256
reward:
  backbone: sentence-transformers/all-MiniLM-L6-v2
  depth: 0.5
  tune: lora
privacy:
  epsilon: 8
  votes_per_user: 1
