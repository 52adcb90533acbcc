# A tiny first stage for the voice of voice-demo, trained from nothing on generated sample clips; downloads nothing
model:
  class_path: lit_tasks.VoiceGPT
  init_args:
    size: tiny
    lr: 0.03
    decay_fraction: 0.5
data:
  class_path: datamodules.VoiceTokenDataModule
  init_args:
    demo: true
trainer:
  max_epochs: 12
