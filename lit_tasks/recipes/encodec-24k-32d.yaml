# AcademiCodec's Encodec_24k_32d, with its losses, initialisation and optimizer
# GPU memory: about 6 GB
model:
  class_path: lit_tasks.Codec
  init_args:
    sample_rate: 24000
    ratios: [2, 2, 2, 4]
    bandwidths: [7.5, 15]
    losses: encodec
    init: pytorch
    log_mel: false
    balancer: false
    waveform_weight: 100.0
    adversarial_weight: 1.0
    feature_weight: 1.0
    commit_weight: 1000.0
    discriminator_start: 500
    lr: 0.0003
    betas: [0.5, 0.9]
    lr_decay: 0.999
    ramp_steps: 0
    ema_decay: null
data:
  class_path: datamodules.AudioFolderDataModule
  init_args:
    sampling: file
    segment_seconds: 1.0
    mix_probability: 0.0
    batch_size: 16
trainer:
  max_epochs: 300
