"""Bytes to arrays and Programs, and back. Nothing here knows a device or runs code from a file."""
