"""embed.py DIRECTORY MODEL: compute Whisper encoder embeddings in a plain transformers loop."""

import sys
from pathlib import Path

import librosa
import torch
from transformers import AutoFeatureExtractor, AutoModel

extractor = AutoFeatureExtractor.from_pretrained(sys.argv[2])
encoder = AutoModel.from_pretrained(sys.argv[2]).encoder
for path in sorted(Path(sys.argv[1]).iterdir()):
    signal, sample_rate = librosa.load(path, sr=16000)
    with torch.no_grad():
        inputs = extractor(signal, sampling_rate=sample_rate, return_tensors="pt").input_features
        layers = [
            states[0, : len(signal) // 320] for states in encoder(inputs, output_hidden_states=True).hidden_states
        ]
    print(path, torch.cat([statistic for layer in layers for statistic in torch.std_mean(layer, 0)]).shape)
