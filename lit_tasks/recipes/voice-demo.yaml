# LoRA on a tiny network that knows one generated singer, and clips of another; downloads nothing
model:
  class_path: lit_tasks.VoiceLoRA
  init_args:
    version: v4
    size: tiny
    base: demo-singer
    lr: 0.005
    lr_decay: 0.8
data:
  class_path: datamodules.VoiceDataModule
  init_args:
    demo: true
    batch_size: 4
trainer:
  max_epochs: 4
