"""A grid of defenses from one pretrained model, each trained and then attacked."""

from sat_ext.sweep.recipe import Recipe, parse_recipe, read_recipe
from sat_ext.sweep.run import Sweep

__all__ = ["Recipe", "Sweep", "parse_recipe", "read_recipe"]
