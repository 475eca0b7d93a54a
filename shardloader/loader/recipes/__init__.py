"""Batch recipes: which rows of a window form which batch, from their lengths alone."""

from shardloader.loader.recipes.base import Recipe, padding_share
from shardloader.loader.recipes.batches import Batches, Order
from shardloader.loader.recipes.buckets import Buckets
from shardloader.loader.recipes.budget import Budget
from shardloader.loader.recipes.packed import Packed
from shardloader.loader.recipes.rows import Rows

__all__ = ["Batches", "Buckets", "Budget", "Order", "Packed", "Recipe", "Rows", "padding_share"]
