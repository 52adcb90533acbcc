# A tiny codec, trained with discriminators on generated vowels; downloads nothing
model:
  class_path: lit_tasks.Codec
  init_args:
    sample_rate: 8000
    ratios: [5, 4, 4]
    bandwidths: [0.5, 1, 2]
    width: 6
    latent_size: 16
    codebook_size: 32
    discriminator_width: 4
    stft_sizes: [256]
    periods: [3]
    scales: 1
    discriminator_start: 281
    lr: 0.003
    ramp_steps: 10
data:
  class_path: datamodules.AudioFolderDataModule
  init_args:
    demo: true
    segment_seconds: 0.25
    epoch_size: 320
    val_fraction: 0.1
    val_segments: 8
    batch_size: 4
trainer:
  max_epochs: 4
