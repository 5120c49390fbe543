"""ResNet-50 and MiniLM, without their weights."""

from torch import nn
from transformers import BertConfig, BertModel, ResNetConfig, ResNetForImageClassification

GAIN = 2.0


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = ResNetForImageClassification(ResNetConfig(num_labels=1000))

    def forward(self, images):
        return self.net(images).logits * GAIN


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536))

    def forward(self, ids, mask):
        return self.net(input_ids=ids, attention_mask=mask).last_hidden_state * GAIN
