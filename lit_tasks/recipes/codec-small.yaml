# A 16 kHz speech codec at 0.8 to 3.2 kbit/s that learns in minutes on a CPU
model:
  class_path: lit_tasks.Codec
  init_args:
    sample_rate: 16000
    ratios: [5, 4, 4, 2]
    bandwidths: [0.8, 1.6, 3.2]
    width: 8
    latent_size: 32
    codebook_size: 256
    discriminator_width: 8
    stft_sizes: [1024, 256]
    periods: [2, 3, 5]
    scales: 1
    discriminator_start: 2001  # resume with a higher --trainer.max_steps for the adversarial phase
    adversarial_weight: 0.05
    feature_weight: 0.15
    lr: 0.0015
    ramp_steps: 20
data:
  class_path: datamodules.AudioFolderDataModule
  init_args:
    segment_seconds: 0.3
    epoch_size: 2000
    batch_size: 4
trainer:
  max_steps: 2000
