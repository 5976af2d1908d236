"""check_loss: hard inputs, tried under a watch."""

from stepdoctor.audit.check import check_loss

__all__ = ["check_loss"]
