# A tiny classifier on generated sample photos; downloads nothing
model:
  class_path: lit_tasks.ImageClassifier
  init_args:
    backbone: torchvision/mobilenet_v3_small
    pretrained: false
    image_size: 64
    schedule: constant
data:
  class_path: datamodules.ImageFolderDataModule
  init_args:
    demo: true
trainer:
  max_epochs: 8
