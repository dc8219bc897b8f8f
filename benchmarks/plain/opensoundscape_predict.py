"""opensoundscape_predict.py DIRECTORY: run a ResNet-18 with random weights on windows of 5 s, the default length."""

import sys
from pathlib import Path

from opensoundscape import CNN
from opensoundscape.ml.cnn_architectures import resnet18

if __name__ == "__main__":
    classes = [str(index) for index in range(15)]
    model = CNN(resnet18(len(classes), weights=None, num_channels=1), classes, sample_duration=5.0, sample_rate=44100)
    files = [str(path) for path in sorted(Path(sys.argv[1]).iterdir())]
    print(model.predict(files).shape)  # on a CPU, larger batches and loader processes are slower
