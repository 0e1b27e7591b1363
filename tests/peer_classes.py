"""PyTorch's losses for classes that have weights."""

import torch


def class_losses(cases):
    """The loss and its gradient for each (logits, targets, weights, smoothing). Targets of 0 and 1 are flags."""
    found = []
    for logits, targets, weights, smoothing in cases:
        logits, targets = torch.tensor(logits, requires_grad=True), torch.tensor(targets)
        weights = torch.tensor(weights, dtype=logits.dtype)
        if targets.ndim == 2:
            loss = torch.nn.BCEWithLogitsLoss(pos_weight=weights)(logits, targets * (1 - smoothing) + smoothing / 2)
        else:
            loss = torch.nn.CrossEntropyLoss(weights, label_smoothing=smoothing)(logits, targets.long())
        loss.backward()
        found.append((loss.item(), logits.grad.numpy()))
    return found
