# The old trainer's recipe, faults included (96-pixel crops, random hue), for comparison only
# GPU memory: about 2 GB
model:
  class_path: lit_tasks.ImageClassifier
  init_args:
    backbone: torchvision/resnet18
    image_size: 224
    resize: crop
    crop_fraction: 0.875
    interpolation: bilinear
    mode: finetune
    optimizer: sgd
    lr: 0.1
    schedule: step
data:
  class_path: datamodules.ImageFolderDataModule
  init_args:
    batch_size: 8
    min_crop_area: 0.08
    patch_size: 96
    jitter: 0.5
    hue: 0.5
trainer:
  max_epochs: 35
