"""Unoptimized PyTorch implementations of the papers' networks."""

from torch import nn


def build_han2016(class_count=15):
    layers = []
    channels = 1
    for out_channels in 32, 64, 128, 256:
        layers += [nn.Conv2d(channels, out_channels, 3, padding=2), nn.LeakyReLU(0.33)]
        layers += [nn.Conv2d(out_channels, out_channels, 3, padding=2), nn.LeakyReLU(0.33)]
        layers += [nn.MaxPool2d(3), nn.Dropout(0.25)] if out_channels < 256 else [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        channels = out_channels
    return nn.Sequential(
        *layers, nn.Linear(256, 1024), nn.LeakyReLU(0.33), nn.Dropout(0.5), nn.Linear(1024, class_count)
    )


def build_han2017(class_count=15):
    layers = []
    channels = 1
    for out_channels in 32, 64, 128, 256:
        for in_channels in channels, out_channels:
            layers += [
                nn.ZeroPad2d(1),
                nn.BatchNorm2d(in_channels, 1e-3, 0.01),
                nn.ReLU(),
                nn.Conv2d(in_channels, out_channels, 3, padding=1),
            ]
        layers += [nn.MaxPool2d(3)] if out_channels < 256 else [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        channels = out_channels
    return nn.Sequential(*layers, nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, class_count))
