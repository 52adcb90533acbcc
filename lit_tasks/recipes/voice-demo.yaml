# LoRA on a tiny untrained voice network and generated sample clips; downloads nothing
model:
  class_path: lit_tasks.VoiceLoRA
  init_args:
    version: v4
    size: tiny
    base: demo
    lr: 0.005
data:
  class_path: datamodules.VoiceDataModule
  init_args:
    demo: true
    batch_size: 4
trainer:
  max_epochs: 4
