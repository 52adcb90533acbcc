# ResNet-18 for jetson-inference, with its runtime's preprocessing
# GPU memory: about 2 GB
model:
  class_path: lit_tasks.ImageClassifier
  init_args:
    backbone: torchvision/resnet18
    # The same architecture as torchvision's own weights, trained to a higher ImageNet accuracy.
    backbone_weights: timm/resnet18.a1_in1k
    image_size: 224
    resize: stretch
    interpolation: nearest
    mode: auto
    refine_share: 0.75
data:
  class_path: datamodules.ImageFolderDataModule
