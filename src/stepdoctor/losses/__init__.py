"""Losses that stay right on the inputs that break hand-written ones."""

from stepdoctor.losses.chamfer import ChamferLoss, chamfer_loss
from stepdoctor.losses.jacobian import jacobian_penalty
from stepdoctor.losses.masked_bce import MaskedBCELoss, masked_bce_loss
from stepdoctor.losses.nearest_neighbor import NearestNeighborLoss, nearest_neighbor_loss
from stepdoctor.losses.r1 import r1_penalty
from stepdoctor.losses.rmse import RMSELoss, rmse_loss
from stepdoctor.losses.triplet import BatchHardTripletLoss, batch_hard_triplet_loss
from stepdoctor.losses.wgan import gradient_penalty

__all__ = [
    "BatchHardTripletLoss",
    "ChamferLoss",
    "MaskedBCELoss",
    "NearestNeighborLoss",
    "RMSELoss",
    "batch_hard_triplet_loss",
    "chamfer_loss",
    "gradient_penalty",
    "jacobian_penalty",
    "masked_bce_loss",
    "nearest_neighbor_loss",
    "r1_penalty",
    "rmse_loss",
]
