# A tiny regressor that counts discs in generated sample photos; downloads nothing
model:
  class_path: lit_tasks.ImageRegressor
  init_args:
    backbone: timm/test_resnet
    pretrained: false
    image_size: 64
    schedule: constant
data:
  class_path: datamodules.ImageTableDataModule
  init_args:
    demo: true
trainer:
  max_epochs: 6
