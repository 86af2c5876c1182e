"""The losses, as operations from predictions and targets. `reduction` is "mean", "sum" or "none"."""

from cospan.api.operation import Operation

cross_entropy = Operation("cross_entropy")
binary_cross_entropy_with_logits = Operation("binary_cross_entropy_with_logits")
mse_loss = Operation("mse_loss")
l1_loss = Operation("l1_loss")
huber_loss = Operation("huber_loss")
