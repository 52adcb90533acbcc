# Fine-tune the first stage of GPT-SoVITS; needs --data.root EXPERIMENT and --model.base s1v3.ckpt
seed_everything: 1234
model:
  class_path: lit_tasks.VoiceGPT
data:
  class_path: datamodules.VoiceTokenDataModule
trainer:
  max_epochs: 15
  accumulate_grad_batches: 4
