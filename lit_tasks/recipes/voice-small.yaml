# The voice network at a size for CPUs: --model.mode all trains a base, and --model.base CKPT adapts it
model:
  class_path: lit_tasks.VoiceLoRA
  init_args:
    version: v4
    size: small
    lr: 0.001
    lr_decay: 0.8
    val_samples: 4
data:
  class_path: datamodules.VoiceDataModule
  init_args:
    batch_frames: 1000
trainer:
  max_epochs: 8
  gradient_clip_val: 1.0
