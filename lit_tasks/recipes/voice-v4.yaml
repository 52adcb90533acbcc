# Fine-tune GPT-SoVITS v4 with LoRA; needs --data.root EXPERIMENT and --model.base s2Gv4.pth
# GPU memory: about 7 GB with clips of 20 s, the longest that it takes, and 4 GB with clips of 5 s
seed_everything: 1234
model:
  class_path: lit_tasks.VoiceLoRA
  init_args:
    version: v4
data:
  class_path: datamodules.VoiceDataModule
trainer:
  max_epochs: 2
