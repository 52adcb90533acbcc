# A full-size 24 kHz audio codec at 1.5 to 12 kbit/s, for a GPU; also the recipe for fine-tuning
# GPU memory: about 6 GB
model:
  class_path: lit_tasks.Codec
data:
  class_path: datamodules.AudioFolderDataModule
  init_args:
    epoch_size: 16000
trainer:
  max_steps: 400000
