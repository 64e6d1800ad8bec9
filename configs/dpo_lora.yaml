# A language model tuned privately by DPO, with LoRA, from data.path=pairs.jsonl
method: dpo
steps: 40
batch_size: 256
reward:
  backbone: distilbert/distilgpt2
  tune: lora
  micro_batch: 2
privacy:
  epsilon: 8
  clip: 0.1
  votes_per_user: 1
