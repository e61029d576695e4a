"""Losses. Those of CRFs and CTC are in `sequence`."""
