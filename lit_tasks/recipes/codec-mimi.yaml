# Fine-tunes the decoder of Kyutai's Mimi at 1.1 kbit/s, and keeps every token; minutes on a CPU
model:
  class_path: lit_tasks.Codec
  init_args:
    init_from: kyutai/mimi
    bandwidths: [1.1]
    discriminator_start: 201  # resume with a higher --trainer.max_steps for the adversarial phase
    ramp_steps: 5
data:
  class_path: datamodules.AudioFolderDataModule
  init_args:
    segment_seconds: 0.96
    epoch_size: 100
    val_segments: 16
    batch_size: 2
trainer:
  max_steps: 200
