import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import load_file

import lit_tasks
from callbacks import RunCheckpoints
from datamodules import ImageFolderDataModule
from lit_tasks import UserError
from lit_tasks.vision import backbones
from lit_tasks.vision.batches import Classes
from tests.helpers import checkpoint, classifier, differing, fitted, write

LABELS = Classes(["a", "b", "c"], [1, 1, 1], 3, False)
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
HUB_MODELS = {
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, intermediate_size=32)),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**SMALL)),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ),
    "swin": lambda: transformers.SwinForImageClassification(
        transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4)
    ),
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(
            vision_config=SMALL | {"intermediate_size": 32},
            text_config={"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16},
        )
    ),
}


def hub_folder(kind):
    model = HUB_MODELS[kind]()
    model.save_pretrained(kind)
    write(
        f"{kind}/preprocessor_config.json", json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": 32})
    )
    return model


def built(backbone, **options):
    task = classifier(backbone=backbone, **options)
    task.adapt_to({"labels": LABELS})
    return task.eval()


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnet18", 32),
        ("alexnet", 64),
        ("squeezenet1_1", 48),
        ("densenet121", 32),
        ("efficientnet_b0", 32),
        ("mobilenet_v3_small", 32),
        ("googlenet", 64),
        ("regnet_x_400mf", 32),
        ("mnasnet0_5", 32),
        ("shufflenet_v2_x0_5", 32),
        ("convnext_tiny", 32),
        ("swin_t", 32),
    ],
)
def test_a_torchvision_backbone_is_that_model_with_a_new_head(name, size):
    task = built(name, image_size=size)
    task.export("state-dict", Path("weights.pth"))
    options = {"init_weights": False} if name == "googlenet" else {}
    native = torchvision.models.get_model(name, num_classes=3, **options).eval()
    native.load_state_dict(torch.load("weights.pth", weights_only=True))
    images = torch.rand(2, 3, size, size)
    torch.testing.assert_close(task(images), native((images - task.network.mean) / task.network.std))


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_vit", "test_efficientnet", "test_convnext", "repvit_m0_9", "dla46_c"]
)
def test_a_timm_backbone_is_that_model_with_a_new_head(name):
    task = built(f"timm/{name}")
    task.export("safetensors", Path("weights.safetensors"))
    native = timm.create_model(name, num_classes=3, **task.fact("backbone")["options"]).eval()
    native.load_state_dict(load_file("weights.safetensors"))
    images, config = torch.rand(2, 3, 32, 32), native.pretrained_cfg
    normalised = torchvision.transforms.functional.normalize(images, config["mean"], config["std"])
    torch.testing.assert_close(task(images), native(normalised))


@pytest.mark.parametrize("kind", HUB_MODELS)
def test_a_hugging_face_folder_trains_and_reopens_without_the_folder(kind, colours):
    source = hub_folder(kind)
    task = lit_tasks.ImageClassifier(kind, mode="lora")
    fitted(task, ImageFolderDataModule(colours), 2, callbacks=[RunCheckpoints()])
    assert task.preprocessing.size == 32 and task.fact("backbone")["std"] == [0.25] * 3
    originals = {tensor.numpy().tobytes() for tensor in source.state_dict().values()}
    ours = {name: tensor for name, tensor in task.network.backbone.state_dict().items() if "lora_" not in name}
    assert all(tensor.numpy().tobytes() in originals for tensor in ours.values())
    Path(kind).rename("gone")
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(lit_tasks.load("checkpoints/best.ckpt")(images), task(images))


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_checkpoint_cannot_name_a_kernel_on_the_hub(colours, key):
    hub_folder("vit")
    task = fitted(lit_tasks.ImageClassifier("vit"), ImageFolderDataModule(colours), callbacks=[RunCheckpoints()])
    content, images = checkpoint("."), torch.rand(2, 3, 32, 32)
    content["lit_tasks"]["blueprint"]["backbone"]["config"][key] = "example-owner/example-kernel"
    torch.save(content, "edited.ckpt")
    assert torch.equal(lit_tasks.load("edited.ckpt")(images), task(images))


def test_a_folder_cannot_name_a_kernel_on_the_hub():
    hub_folder("vit")
    images = torch.rand(2, 3, 32, 32)

    def features():
        return backbones.create("vit", True, None, None)(images)[0]

    expected = features()
    config = json.loads(Path("vit/config.json").read_text(encoding="utf-8"))
    write("vit/config.json", json.dumps(config | {"attn_implementation": "example-owner/example-kernel"}))
    assert torch.equal(features(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dinov2", "clip"])
def test_a_hugging_face_model_trains_on_cuda_without_the_hub(kind, colours):
    hub_folder(kind)
    task = lit_tasks.ImageClassifier(kind, mode="finetune")
    fitted(task, ImageFolderDataModule(colours), 2, accelerator="cuda", devices=1, precision="bf16-mixed")
    assert len(task.history) == 2 and not task.network.backbone.model.use_kernels


def test_a_checkpoint_survives_transformers_renaming_its_layers(colours):
    hub_folder("vit")
    task = fitted(
        lit_tasks.ImageClassifier("vit", mode="lora"), ImageFolderDataModule(colours), 2, callbacks=[RunCheckpoints()]
    )
    saved, images = checkpoint("."), torch.rand(2, 3, 32, 32)
    expected = lit_tasks.load("checkpoints/last.ckpt")(images)
    # The names that ViT had in memory up to transformers 5.0, and still has in its published files.
    old = {
        "layers.": "encoder.layer.",
        "attention.q_proj": "attention.attention.query",
        "attention.k_proj": "attention.attention.key",
    }
    old |= {"attention.v_proj": "attention.attention.value", "attention.o_proj": "attention.output.dense"}
    old |= {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
    for now, then in old.items():
        saved["state_dict"] = {name.replace(now, then): value for name, value in saved["state_dict"].items()}
    assert any("attention.attention.query.lora_A" in name for name in saved["state_dict"])
    torch.save(saved, "old.ckpt")
    assert torch.equal(lit_tasks.load("old.ckpt")(images), expected) and task.classes


def test_weights_come_from_a_local_file_or_folder():
    source = timm.create_model("test_resnet")
    torch.save({"state_dict": {f"module.{key}": value for key, value in source.state_dict().items()}}, "wrapped.pth")
    timm.models._hub.save_for_hf(source, "folder", safe_serialization=True)
    expected = {key: value for key, value in source.state_dict().items() if not key.startswith("fc.")}
    for name, weights in [("timm/test_resnet", "wrapped.pth"), ("test_resnet", "folder"), ("folder", None)]:
        assert not differing(backbones.create(name, True, weights, 32).model.state_dict(), expected)
    hub = hub_folder("vit")
    loaded = backbones.create("vit", False, "vit/model.safetensors", None).model
    assert not differing(loaded.state_dict(), hub.vit.state_dict())


@pytest.mark.parametrize(
    ("saved", "wanted", "message"), [("resnet18", "resnet34", "lacks"), ("resnet34", "resnet18", "also holds")]
)
def test_weights_of_another_architecture_are_refused(saved, wanted, message):
    torch.save(torchvision.models.get_model(saved).state_dict(), "weights.pth")
    with pytest.raises(UserError, match=f"does not fit '{wanted}': it {message}"):
        backbones.create(wanted, True, "weights.pth", 32)


@pytest.mark.parametrize(("name", "size", "weights"), [("googlenet", 64, [0.3, 0.3]), ("inception_v3", 299, [0.4])])
def test_auxiliary_heads_add_their_losses_and_stay_out_of_the_scores(name, size, weights, colours):
    class Watched(lit_tasks.ImageClassifier):
        def _loss(self, outputs, encoded):
            losses.append(super()._loss(outputs, encoded))
            return losses[-1]

        def on_before_backward(self, loss):
            main, *auxiliary = (part.item() for part in losses)
            assert loss.item() == pytest.approx(
                main + sum(w * part for w, part in zip(weights, auxiliary, strict=True))
            )

    losses = []
    task = Watched(name, pretrained=False, image_size=size)
    fitted(
        task,
        ImageFolderDataModule(colours, batch_size=2),
        limit_train_batches=1,
        limit_val_batches=1,
        num_sanity_val_steps=0,
    )
    assert task.history[0]["train/loss"] == pytest.approx(losses[0].item())
    assert task(torch.rand(1, 3, size, size)).shape == (1, 3)


def test_a_size_that_the_backbone_cannot_take_is_named():
    with pytest.raises(UserError, match=r"cannot take images of 8 pixels.*--model\.image_size"):
        built("alexnet", image_size=8)
    with pytest.raises(UserError, match="299"):
        built("inception_v3", image_size=224)
