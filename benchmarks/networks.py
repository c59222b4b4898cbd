"""ResNet and a small text encoder in plain PyTorch."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

_HUB = {18: "timm/resnet18.a1_in1k", 50: "timm/resnet50.a1_in1k"}
_DEPTHS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class Block(nn.Module):
    """One residual block of a ResNet, with its layers named as in the published weights."""

    def __init__(self, channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.width = width * 4 if bottleneck else width
        plan = (
            [(1, 1, width), (3, stride, width), (1, 1, self.width)]
            if bottleneck
            else [(3, stride, width), (3, 1, width)]
        )
        self.conv3, self.bn3, self.bottleneck, before = nn.Identity(), nn.Identity(), bottleneck, channels
        for number, (kernel, step, after) in enumerate(plan, 1):
            setattr(self, f"conv{number}", nn.Conv2d(before, after, kernel, step, kernel // 2, bias=False))
            setattr(self, f"bn{number}", nn.BatchNorm2d(after))
            before = after
        projection = [nn.Conv2d(channels, self.width, 1, stride, bias=False), nn.BatchNorm2d(self.width)]
        self.downsample = nn.Sequential(*projection) if channels != self.width else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.bottleneck:
            y = self.bn3(self.conv3(y.relu()))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    """A ResNet with timm's weights that maps uint8 images of 224 by 224 by 3 to ImageNet's 1,000 logits."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.conv1, self.bn1, channels = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), 64
        for stage, count in enumerate(_DEPTHS[depth]):
            blocks = []
            for index in range(count):
                blocks.append(Block(channels, 64 * 2**stage, 2 if stage and not index else 1, depth >= 50))
                channels = blocks[-1].width
            setattr(self, f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(channels, 1000)
        self.load_state_dict(load_file(hf_hub_download(_HUB[depth], "model.safetensors")))
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]) * 255)
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]) * 255)
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = ((x.to(self.mean.dtype) - self.mean) / self.deviation).permute(0, 3, 1, 2)
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))).float()


class Encoder(nn.Module):
    """An encoder the size of MiniLM-L6, with random weights, that maps token IDs to their mean embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(30522, 384)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True) for _ in range(6)))
        self.eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embed(x)).mean(1).float()
