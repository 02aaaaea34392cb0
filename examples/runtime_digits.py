"""Train a small CNN with CAME on scikit-learn's bundled 8 × 8 digits. Needs scikit-learn."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from basalt_npu.runtime import (
    BC,
    BCHW,
    CAME,
    Activation,
    Basalt,
    BatchNorm2d,
    Conv2d,
    CosineAnnealingLR,
    CrossEntropyLoss,
    Dropout,
    Flatten,
    Linear,
    MaxPool2d,
    Sequential,
    Tensor,
    no_grad,
)

EPOCHS, BATCHES = 12, 21


def build(seed: int) -> Sequential[BCHW, BC]:
    return (
        Sequential.start()
        .add(Conv2d(1, 16, 3, padding=1, use_bias=False, seed=seed))
        .add(BatchNorm2d(16))
        .add(Activation(Activation.Kind.RELU))
        .add(Conv2d(16, 32, 3, padding=1, use_bias=False, seed=seed))
        .add(BatchNorm2d(32))
        .add(Activation(Activation.Kind.RELU))
        .add(MaxPool2d(2))
        .add(Flatten())
        .add(Dropout(0.25, seed=seed))
        .add(Linear(32 * 4 * 4, 10, seed=seed))
    )


def main(seed: int = 0) -> None:
    digits = load_digits()
    images, held_out_images, labels, held_out_labels = train_test_split(
        digits.images[:, None] / 16, digits.target, stratify=digits.target, random_state=seed
    )
    shuffler = np.random.default_rng(seed)

    with Basalt():
        model, criterion = build(seed), CrossEntropyLoss()
        optimizer = CAME(model.parameters(), 1e-3, weight_decay=0.01)
        scheduler = CosineAnnealingLR(optimizer, EPOCHS * BATCHES)
        for epoch in range(1, EPOCHS + 1):
            total = 0.0
            for batch in np.array_split(shuffler.permutation(len(images)), BATCHES):
                loss = criterion(model(Tensor.of(images[batch])), Tensor.of(labels[batch]))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                total += loss.item()
            print(f"epoch {epoch:2}: training loss {total / BATCHES:.4f}")

        with no_grad():
            predicted = model.eval()(Tensor.of(held_out_images)).numpy().argmax(axis=1)
    accuracy = np.mean(predicted == held_out_labels)
    print(f"accuracy on {len(predicted)} held-out images: {accuracy:.2%}")


if __name__ == "__main__":
    main()
