"""The passes that fold, fuse and plan a Program."""
