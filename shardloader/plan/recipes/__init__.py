"""Batch recipes: which rows of a window form which batch, from their lengths alone."""

from shardloader.plan.recipes.base import Recipe, padding_share
from shardloader.plan.recipes.batches import Batches, Order
from shardloader.plan.recipes.buckets import Buckets
from shardloader.plan.recipes.budget import Budget
from shardloader.plan.recipes.concat import Concat
from shardloader.plan.recipes.lines import Lines
from shardloader.plan.recipes.packed import Packed
from shardloader.plan.recipes.rows import Rows

__all__ = [
    "Batches",
    "Buckets",
    "Budget",
    "Concat",
    "Lines",
    "Order",
    "Packed",
    "Recipe",
    "Rows",
    "padding_share",
]
