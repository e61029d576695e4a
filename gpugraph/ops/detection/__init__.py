"""Boxes, proposals, regions of interest and non-maximum suppression."""
