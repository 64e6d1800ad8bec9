# Soft actor-critic, for any env.id with continuous actions and in any units
method: sac
steps: 20_000
lr: 1e-3
batch_size: 128
env:
  id: Pendulum-v1
network:
  hidden: [128, 128]
transfer:
  correction:
    hidden: [32]
    lr: 3e-3
