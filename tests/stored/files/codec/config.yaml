seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: 6
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lit_tasks.Codec
  init_args:
    init_from: null
    sample_rate: 8000
    ratios:
    - 4
    - 2
    bandwidths:
    - 3.0
    - 6.0
    - 9.0
    width: 2
    latent_size: 8
    codebook_size: 8
    code_size: null
    lstm_layers: null
    causal: null
    padding: null
    discriminator_width: 2
    stft_sizes:
    - 64
    periods:
    - 3
    scales: 1
    init: gain
    losses: encodec
    log_mel: true
    reconstruction_weight: 1.0
    waveform_weight: 20.0
    adversarial_weight: 0.1
    feature_weight: 0.3
    commit_weight: 0.03
    balancer: true
    discriminator_start: 2
    quantizer_dropout: null
    revive_below: 0.25
    lr: 0.0003
    betas:
    - 0.8
    - 0.99
    weight_decay: 0.01
    lr_decay: 0.999
    ramp_steps: 2
    ema_decay: 0.99
    pesq: false
    patience: null
data:
  class_path: datamodules.AudioFolderDataModule
  init_args:
    root: audio
    val_root: null
    test_root: null
    segment_seconds: 0.05
    sampling: duration
    epoch_size: 8
    mix_probability: 0.0
    val_fraction: 0.3
    split_seed: 0
    val_seconds: 0.1
    val_segments: 1
    skip_bad: true
    demo: false
    batch_size: 2
    num_workers: null
    seed: null
config_version: 1
checkpoints:
  every_n_seconds: 60.0
  every_n_steps: null
  keep_every_n_epochs: null
