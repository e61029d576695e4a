"""Programs, tracing, and the passes that fold, fuse and plan them. Nothing here knows a device."""
